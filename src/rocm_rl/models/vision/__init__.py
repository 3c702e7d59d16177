"""What a vision-language model needs beside its tokens.

`image.py` has an image and its place in a sequence. `processor.py` turns images into tokens and
tensors with the model's own processor. `config.py` reads what config.json says about images, and
`sizes.py` what the vision tower costs. `tower.py` finds the tower in transformers' model, and is
the only one that imports torch.
"""
