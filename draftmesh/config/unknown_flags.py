"""Says what to use in place of a flag that is misspelt, or is llama.cpp's."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches

from draftmesh.config.flags import dashed

_AS_MODEL = "give the file, or REPO:TYPE, as MODEL or to --model"


def _default(key: str, value: float) -> str:
    return f"use --override-generation-config '{{\"{key}\": {value}}}', or set it in a request"


# The first flag that a remedy names must be the command's, or the next row is tried.
_LLAMA_CPP = (
    ("-m -hf -hfr --hf-repo -hff --hf-file", _AS_MODEL),
    ("-c --ctx-size", "use --max-model-len, which is for each request"),
    ("-ngl --gpu-layers --n-gpu-layers", "use --device cuda or cpu, for the whole model"),
    ("-dev -mg --main-gpu", "use --device cuda:N"),
    ("-sm --split-mode -ts --tensor-split", "use --tensor-parallel-size"),
    ("-np --parallel", "use --max-num-seqs"),
    ("-b --batch-size -ub --ubatch-size", "use --max-num-batched-tokens"),
    ("-t -tb --threads-batch", "use --threads"),
    ("-ctk --cache-type-k -ctv --cache-type-v", "use --kv-cache-dtype fp8"),
    ("-cram --cache-ram", "use --kv-cache-memory-bytes"),
    ("--slot-save-path", "use --kv-disk-dir"),
    ("--no-cache-prompt", "use --no-enable-prefix-caching"),
    (
        "-md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf",
        "use --drafter auto --drafter sibling:MODEL, or on a GPU model:MODEL",
    ),
    ("--spec-type --spec-default", "use --drafter, or drop it: speculation is on by default"),
    ("--draft --draft-n --draft-max --spec-draft-n-max", "use --draft-tokens"),
    ("-devd --device-draft -ngld --gpu-layers-draft --n-gpu-layers-draft", "use --draft-device"),
    ("-a --alias", "use --served-model-name"),
    ("--chat-template-file", "use --chat-template"),
    ("--chat-template-kwargs", "use --default-chat-template-kwargs"),
    ("--reasoning-format", "use --reasoning-parser"),
    ("--lora --lora-scaled", "use --lora-modules NAME=PATH, with a PEFT folder"),
    ("-mm", "use --mmproj"),
    ("--image-max-tokens", "use --max-image-tokens"),
    ("--no-mmproj", "use --max-image-tokens 0"),
    (
        "--embedding --embeddings --rerank --reranking --pooling",
        "embedding models and rerankers are known by their files; else use --convert",
    ),
    (
        "--override-kv --rope-scaling --rope-scale --rope-freq-base --rope-freq-scale "
        "--rope-theta --yarn-orig-ctx",
        "use --hf-overrides, with config.json's keys",
    ),
    ("--temp", "use --temperature"),
    ("-n --predict --n-predict", "use --max-tokens"),
    ("--temp --temperature", _default("temperature", 0.8)),
    ("-n --predict --n-predict", _default("max_new_tokens", 512)),
    ("--top-k", _default("top_k", 40)),
    ("--top-p", _default("top_p", 0.95)),
    ("--min-p", _default("min_p", 0.05)),
    ("--repeat-penalty", _default("repetition_penalty", 1.1)),
    ("--presence-penalty", _default("presence_penalty", 1.5)),
    ("--frequency-penalty", _default("frequency_penalty", 0.5)),
    ("--ssl-cert-file", "use --ssl-certfile"),
    ("--ssl-key-file", "use --ssl-keyfile"),
    ("--api-key-file", "use --api-key, or set DRAFTMESH_API_KEY"),
    ("-to", "use --client-timeout"),
    ("-v --verbose --log-verbose -lv --verbosity", "use --log-level info"),
    ("--offline", "set HF_HUB_OFFLINE=1"),
    ("-hft", "set HF_TOKEN"),
    ("--jinja -fa --flash-attn -cb --cont-batching --metrics", "that is always on; drop it"),
    (
        "--mlock --mmap --no-mmap -cmoe --cpu-moe -ncmoe --n-cpu-moe -ot --override-tensor",
        "all weights are loaded on one kind of device; drop it",
    ),
)


def llama_cpp_remedy(word: str, ours: Collection[str]) -> str | None:
    """`ours` has the names of the command's fields."""
    flags = set(map(dashed, ours))
    for names, remedy in _LLAMA_CPP:
        needed = re.findall(r"--[a-z-]+", remedy.replace("--no-", "--"))[:1]
        if word in names.split() and word not in flags and flags.issuperset(needed):
            return remedy
    return None


def _nearest(word: str, ours: Collection[str]) -> list[str]:
    typed = word.lstrip("-").partition(".")[0].lower().replace("-", "_")
    negation = "no_" * typed.startswith("no_")
    typed = typed.removeprefix("no_")
    near = get_close_matches(typed, ours, n=1, cutoff=0.8)
    near += [name for name in ours if sorted(name) == sorted(typed)]
    longer = [
        name for name in ours if len(typed) > 2 and re.search(rf"(^|_){re.escape(typed)}", name)
    ]
    found = (dashed(negation + name) for name in near[:1] or longer[:3])
    return [each for each in found if each != word]  # only a switch can be negated


def unrecognized(words: Iterable[str], ours: Collection[str]) -> str:
    """Ends at a word that may be a misspelt --api-key or --admin-key, since the key comes next."""
    shown = re.sub(r"(?is)((?:admin|api|key|token|secret)[\w-]*)[=: ].*", r"\1", " ".join(words))
    problem = f"unrecognized arguments: {shown}"
    for word in re.findall(r"(?<!\S)-[^\s=]+", shown):
        if remedy := llama_cpp_remedy(word, ours):
            return f"{problem}; {word} is llama.cpp's: {remedy}"
        if near := _nearest(word, ours):
            return f"{problem}; for {word}, use {' or '.join(near)}"
    return problem
