"""python -m conformance.banking77 PATH/TO/banking77. It downloads a model of 90 MB from Hugging Face.

Of each intent's queries, four are cases and ten others are the router's examples. The data is PolyAI's, CC BY 4.0.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from random import Random


def main() -> int:
    queries, random = defaultdict(set), Random(0)
    with Path(sys.argv[1], "test.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            queries[row["category"]].add(" ".join(row["text"].split()))
    drawn = {intent: random.sample(sorted(texts), 14) for intent, texts in sorted(queries.items())}
    with tempfile.TemporaryDirectory() as folder:
        cases, examples = Path(folder, "cases.csv"), Path(folder, "examples.json")
        examples.write_text(json.dumps({intent: texts[4:] for intent, texts in drawn.items()}))
        with cases.open("w", encoding="utf-8", newline="") as file:
            rows = ([text, intent] for intent, texts in drawn.items() for text in texts[:4])
            csv.writer(file).writerows([["input.query", "expect.route"], *rows])
        env = {**os.environ, "BANKING77_EXAMPLES": str(examples), "HF_HUB_DISABLE_TELEMETRY": "1"}

        def command(*arguments: object) -> tuple[int, dict]:
            line = [sys.executable, "-m", "counterfoil", "eval", *map(str, arguments), "--json"]
            done = subprocess.run(line, env=env, stdout=subprocess.PIPE)
            return done.returncode, json.loads(done.stdout)

        for name, router in (("good", "good"), ("same", "good"), ("worse", "worse")):
            _, report = command(
                cases, "--graph", f"conformance.banking77.router:{router}", "--out", f"{folder}/{name}.json"
            )
            print(
                "{}: {value:.1%} ({low:.1%} to {high:.1%}) of {of}".format(name, **report["summary"]["passed"]),
                flush=True,
            )
        codes = []
        for name in ("same", "worse"):
            code, found = command("compare", f"{folder}/good.json", f"{folder}/{name}.json")
            print(f"good against {name}: {len(found['changes'])} changed, p = {found['p_value']:.2g}, exit code {code}")
            codes.append(code)
    return int(codes != [0, 1])


if __name__ == "__main__":
    sys.exit(main())
