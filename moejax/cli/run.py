"""The command that carries out a config."""

import json
import sys
from pathlib import Path

from moejax.cli.job import Hosts
from moejax.cli.options import Json


def run(config: Path, /, *overrides: str, dry_run: bool = False, as_json: Json = False, hosts: Hosts = Hosts()) -> None:
    """Carry out an experiment that a YAML file describes. Run again, it goes on from where it stopped.

    Args:
        config: The YAML file.
        overrides: KEY=VALUE, as in model.quantize=Q8_0 or steps.finetune.steps=50.
        dry_run: Only check the config, and print it with its defaults and its steps.
    """
    from moejax.runs import running
    from moejax.runs.config import as_yaml, read_config
    from moejax.runs.folder import with_its_folder
    from moejax.runs.inputs import identity_of

    if not dry_run:
        results = running.run(config, overrides)
        print(json.dumps({"folder": str(results.folder), "results": results.rows}) if as_json else results)
        print(f"The results are in {results.folder}", file=sys.stderr)
        return
    plan = with_its_folder(read_config(config, overrides), identity_of)
    done = running.dry_run(plan)
    if as_json:
        print(json.dumps({"folder": str(plan.folder), "config": plan.resolved(), "done": done}))
        return
    print(f"{as_yaml(plan.resolved())}\n# Would run in {plan.folder}:")
    for point, steps in zip(plan.points, done, strict=True):
        swept = "".join(f"{key}={json.dumps(value)} " for key, value in point.swept.items())
        names = (f"{name} (done)" if finished else name for name, finished in steps.items())
        print(f"#   {swept}{', '.join(names)}")
