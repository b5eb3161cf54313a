import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.tools.bench.prompts import read_prompts

FILES = {
    "plain.txt": "  Où?\n\nWhy {not}?\n",
    "prompt.jsonl": '{"prompt": "Où?"}\n\n{"question": "Why {not}?"}',
    "turns": '{"turns": ["Où?", "And then?"]}\n{"turns": ["Why {not}?"]}\n',
    "array.json": '[\n {"prompt": "Où?"},\n "Why {not}?"\n]',
    "chat.jsonl": '{"messages": [{"role": "user", "content": "Où?"},'
    ' {"role": "assistant", "content": "Ici."}]}\n{"prompt": "Why {not}?"}',
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_every_form_gives_the_same_prompts(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FILES[name], encoding, newline=newline)
    prompts = read_prompts(tmp_path / name)
    assert [prompt.to_send(chat=False) for prompt in prompts] == ["Où?", "Why {not}?"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', "line 3, is not JSON"),
        (b'{"prompt": "a"}\n{"text": "b"}', "line 2, has no prompt"),
        (b'{"prompt": "a"}\n{"prompt": "caf\xe9"}', "line 2, is not UTF-8"),
        (b"\n", "has no prompts"),
    ],
)
def test_a_bad_line_is_named(tmp_path, data, cause):
    (tmp_path / "prompts.jsonl").write_bytes(data)
    with pytest.raises(DraftmeshError, match=cause):
        read_prompts(tmp_path / "prompts.jsonl")
