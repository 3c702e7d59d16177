"""rocm-rl data: print each row of a prompt file as it will be used."""

import argparse
import json

from rocm_rl.config.hub import fetch_file
from rocm_rl.data.prompts import label_of, messages_of, prompt_keys, split_slice
from rocm_rl.data.rows import read_rows


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("rocm-rl data", description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--input-key", help="field holding the prompt (default: input, else prompt)")
    parser.add_argument("--label-key", help="field holding the expected answer (default: label)")
    options = parser.parse_args(argv)
    file, rows = split_slice(options.file)
    for row in read_rows(fetch_file(file), prompt_keys(options.input_key), rows):
        prompt, label = messages_of(row, options.input_key), label_of(row, options.label_key, required=False)
        print(json.dumps({"prompt": prompt, "label": label}, default=str))
    return 0
