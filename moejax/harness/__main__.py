"""lm-eval's own command line, with `--model moejax` among the choices."""

from lm_eval.__main__ import cli_evaluate

if __name__ == "__main__":
    cli_evaluate()
