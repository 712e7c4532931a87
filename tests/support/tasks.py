"""A small lm-eval task of each kind, in local files."""

import json

import yaml

_DOCUMENTS = [
    {"question": "Is it 🦙? " * repeats, "choices": ["yes", "no", "it is not known"], "answer": repeats % 3}
    for repeats in (1, 2, 3, 5, 8, 30)
]
_KINDS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"},
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 12, "do_sample": False},
    },
}


def write_tasks(folder):
    (data := folder / "documents.jsonl").write_text("\n".join(map(json.dumps, _DOCUMENTS)))
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test", "doc_to_text": "question"}
    for name, own in _KINDS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | common | own))
    return [str(folder / f"{name}.yaml") for name in _KINDS]
