import functools

import pytest

from tests.images import vision_models


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Return a function that saves each tiny vision model once."""

    @functools.cache
    def folder_of(family):
        return getattr(vision_models, family)(tmp_path_factory.mktemp(family))

    return folder_of


@pytest.fixture(scope="session")
def template(model_folder):
    return vision_models.template_of(model_folder("qwen3_vl"), multimodal_keys={"image": "images"})
