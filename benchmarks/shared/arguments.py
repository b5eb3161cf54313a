import argparse
from pathlib import Path

MODEL, SMALL_MODEL = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


class Parser(argparse.ArgumentParser):
    def add(self, name, default=None, help="", **settings):
        """A flag takes what its default is: a count, a number, a path, text, or a list of one."""
        example = default
        if isinstance(default, list):
            example, settings["nargs"] = next(iter(default), None), "+"
        if example is not None:
            settings["type"] = positive if isinstance(example, int) else type(example)
            help += " (default: %(default)s)"
        self.add_argument(name, default=default, help=help, **settings)

    def add_prompts(self, count):
        self.add_argument("prompts", type=Path, help="a file of prompts, such as Spec-Bench's")
        self.add("--count", count, "use only the first prompts", type=positive)

    def add_sections(self, sections):
        self.add("--only", list(sections), "the sections to run", choices=sections)
