"""The recipes and commands that the documentation shows."""

import re
import shlex
import shutil
from pathlib import Path

import click
import pytest
from helpers import REPOSITORY_ROOT, write_recipe

from plantcompress.cli.main import root_command

README_FILE = REPOSITORY_ROOT / "README.md"
PAGES = [README_FILE, REPOSITORY_ROOT / "reports/README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
YAML_BLOCK_PATTERN = re.compile(r"```yaml\n(.*?)```", re.DOTALL)
RECIPE_EXAMPLES = [
    pytest.param(recipe_text, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, recipe_text in enumerate(re.findall(YAML_BLOCK_PATTERN, page.read_text("utf-8")))
]
TUTORIAL_FILE = REPOSITORY_ROOT / "docs/tutorial.md"
# These options shorten the README's `chain` command.
CHAIN_OVERRIDES = [
    "--set=data.image_size=32",
    "--set=defaults.epochs=1",
    "--set=defaults.views=1",
    "--set=defaults.max_drop=1",
]


@pytest.mark.parametrize("recipe_text", RECIPE_EXAMPLES)
def test_documented_recipe_is_valid(run_cli, tmp_path, recipe_text):
    plan = run_cli("run", write_recipe(tmp_path, recipe_text), "--dry-run", "--json").parse_json()
    assert plan["models"]


def list_commands(page_text: str) -> list[list[str]]:
    """Return the arguments of each `plantcompress` command in `page_text`, without redirections."""
    command_lines = re.findall(r"^plantcompress ([^>\n]*)", page_text.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(command_line, comments=True) for command_line in command_lines]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(REPOSITORY_ROOT).as_posix())
def test_documented_commands_parse(page):
    for name, *arguments in list_commands(page.read_text("utf-8")):
        command = root_command.get_command(click.Context(root_command), name)
        assert command.make_context(name, arguments).command.name == name


def test_tutorial_commands_use_the_outputs_of_its_recipe(run_cli, tmp_path):
    page_text = TUTORIAL_FILE.read_text("utf-8")
    (recipe_text,) = re.findall(YAML_BLOCK_PATTERN, page_text)
    plan = run_cli("run", write_recipe(tmp_path, recipe_text), "--dry-run", "--json").parse_json()
    run_path = f"runs/{plan['recipe']}"
    commands = list_commands(page_text)

    assert {name for name, *_ in commands} == {"audit", "run", "explain", "export", "predict", "check"}
    used_paths = {path for _, path, *_ in commands if path.startswith("runs/")}
    assert used_paths == {run_path, f"{run_path}/models/{plan['models'][-1]['name']}"}


def test_readme_commands_succeed(run_cli, dataset_directory, tmp_path, monkeypatch):
    """Covers the `plantcompress` commands. `make test` itself runs the two `make` commands."""
    monkeypatch.chdir(tmp_path)
    Path("leaves").symlink_to(dataset_directory)
    shutil.copy(dataset_directory / "rust/0000.jpg", "photo.jpg")
    readme_text = README_FILE.read_text("utf-8").replace("--time 5m", "--time 1s --set data.image_size=32")
    commands = list_commands(readme_text)
    assert len(commands) >= 4

    for command, *arguments in commands:
        overrides = CHAIN_OVERRIDES if command == "chain" else []
        result = run_cli(command, *overrides, *arguments)
        assert result.exit_code == 0, result
        assert result.stdout, result
    assert Path("runs/search/models/best/model.onnx").stat().st_size <= 100_000
