"""rocm-rl grade: rows of `response` and `label` in, a line of {"reward": number} each out."""

import argparse
import json
import sys

from rocm_rl.config.hub import fetch_file
from rocm_rl.config.settings import Reward
from rocm_rl.data.prompts import label_of
from rocm_rl.data.rows import read_rows
from rocm_rl.rewards.grader import Grader
from rocm_rl.rewards.rules import SECONDS_PER_ANSWER
from rocm_rl.rollout.event_loop import EventLoop
from rocm_rl.rollout.sample import Sample


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("rocm-rl grade", description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--rm-type", required=True, choices=["math", "dapo", "deepscaler"])
    parser.add_argument("--reward-key", help="for dapo: score (1 or -1, the default) or acc (1 or 0)")
    parser.add_argument("--response-key", default="response")
    parser.add_argument("--label-key", default="label")
    options = parser.parse_args(argv)
    rows = read_rows(fetch_file(options.file), (options.response_key,))
    samples = [Sample(response=row.text(options.response_key), label=label_of(row, options.label_key)) for row in rows]
    with Grader(Reward(rm_type=options.rm_type, reward_key=options.reward_key)) as grader, EventLoop() as loop:
        grades = [loop.submit(grader.grade_once(sample)) for sample in samples]
        for sample, grade in zip(samples, grades, strict=True):
            grade.result()
            print(json.dumps({"reward": sample.reward}))
    if grader.rule.timeouts:
        print(
            f"{grader.rule.timeouts} answers took over {SECONDS_PER_ANSWER} s to compare, and got 0.", file=sys.stderr
        )
    return 0
