"""Every code block in the manual is run or checked, and every link in it leads somewhere."""

import json
import os
import re
import shutil
import subprocess
from itertools import pairwise
from unittest import mock

import pytest
import yaml
from pydantic import TypeAdapter

from counterfoil import ApprovalStatus, EffectStatus, Policy, RunStatus
from counterfoil.evals import case_files
from counterfoil.mcp.files import config as mcp_config
from counterfoil.runtime.project.manifest import Project
from counterfoil.server.notices import channels
from counterfoil.server.options import Options
from counterfoil.server.websocket import messages
from tests.manual import shell
from tests.manual.pages import BLOCKS, PAGES, ROOT, blocks_in, text_of
from tests.manual.reader import Reader

ALONE = ("python", "python continued")
STEPS = ("sh step", "python step", "text output", "json output")

DESK = "counterfoil init ."
USED = f'{DESK}\ncounterfoil run "Refund 10.00 on order A1"'
MCP_RUN = f"{DESK}\ncounterfoil serve"
# What a page's steps take the reader to have done.
BEFORE = {
    **dict.fromkeys(("policy", "identity", "erasure"), DESK),
    **dict.fromkeys(("audit", "retention"), USED),
    **dict.fromkeys(("server", "routes"), MCP_RUN),
}


def commands(file):
    for words, _ in shell.commands_in(file.read_text()):
        shell.check(words)


def states(file):
    moves = re.findall(r"(\w+) +-> (\w+(?: \| \w+)*)", file.read_text())
    named = {state for old, new in moves for state in (old, *new.split(" | "))}
    assert all(" -> " in line for line in file.read_text().splitlines()), "Say what this block is, after its fence."
    assert any(named <= {it.value for it in kind} for kind in (RunStatus, EffectStatus, ApprovalStatus))


def policy(file):
    data = yaml.safe_load(file.read_text())
    for mode in data.get("policies", [None]):
        assert Policy.load(file, mode) if mode else Policy(data)


def notice_file(file):
    with mock.patch.dict(os.environ, MAIL_PASSWORD="password", SLACK_ADDRESS="slack://T0/B0/x"):
        assert channels.load(Options(notice_file=file, public_url="https://desk.example"), file.parent)


def live_request(file):
    data = json.loads(file.read_text())
    [kind] = [it for it in messages.Request.__subclasses__() if it.model_fields["action"].default == data["action"]]
    TypeAdapter(kind).validate_python({key: value for key, value in data.items() if key != "ref"})


def typescript(file):
    if not (shutil.which("node") and (ROOT / "node_modules").is_dir()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Node, with `npm ci`, is not installed.")
    client = ROOT / "clients/typescript"
    options = {"paths": {"@counterfoil/client": [str(client / "src/index.ts")]}, "noEmit": True, "rootDir": "/"}
    config = {"extends": str(client / "tsconfig.json"), "compilerOptions": options, "include": ["example.mts"]}
    file.with_name("tsconfig.json").write_text(json.dumps(config))
    file.rename(file.with_name("example.mts"))
    command = ["node", ROOT / "node_modules/typescript/bin/tsc"]
    checked = subprocess.run(command, cwd=file.parent, capture_output=True, text=True, timeout=120)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def flowchart(file):
    text = file.read_text()
    labelled = set(re.findall(r"(\w+)[\[(]+\"", text))
    assert text.startswith("flowchart ")
    assert {*re.findall(r"^ +(\w+)", text, re.MULTILINE), *re.findall(r"--> (\w+)", text)} == labelled


CHECKS = {
    "": states,
    "mermaid": flowchart,
    "sh": commands,
    "ts": typescript,
    "json project": Project.read,
    "json mcp": mcp_config.read,
    "json live": live_request,
    "yaml policy": policy,
    "yaml notices": notice_file,
    "yaml cases": case_files.read,
}


def is_step(block):
    return bool(block.file) or block.words in STEPS


def left_out(blocks):
    def is_covered(block):
        if block.words == "python pytest":
            return block.page == "testing"  # Which tests/cli/commands/test_first_steps.py runs, in the desk.
        if block.file:
            return any(it.page == block.page and it.line > block.line and it.words in STEPS for it in blocks)
        return block.words in (*ALONE, *STEPS, *CHECKS)

    return [str(block) for block in blocks if not is_covered(block)]


def test_every_block_is_run_or_checked():
    assert left_out(BLOCKS) == [], "docs/project/contributing.md lists the words that may follow a fence."


@pytest.mark.parametrize(
    "text", ["```py\n1\n```", "~~~json\n1\n~~~", "- A\n\n  ```bash\n  ls\n  ```", "```python file=unused.py\n1\n```"]
)
def test_a_block_that_nothing_covers_is_found(text):
    assert len(left_out(blocks_in("page", text))) == 1


@pytest.mark.parametrize(
    "line",
    ["counterfoil db dump", "counterfoil runs --all", "export COUNTERFOIL_X=1", "make it", "pip install .[x]", "ls"],
)
def test_a_command_that_names_what_does_not_exist_is_found(line):
    with pytest.raises(Exception, match="No such"):
        shell.check(line.split())


@pytest.mark.parametrize("block", [it for it in BLOCKS if it.words in ALONE], ids=str)
def test_example(block, tmp_path):
    earlier = [it.text for it in BLOCKS if it.page == block.page and it.line < block.line and it.words == "python"]
    Reader(tmp_path).run(earlier[-1] + block.text if block.words == "python continued" else block.text)


@pytest.mark.parametrize("page", sorted({it.page for it in BLOCKS if is_step(it)}))
def test_following_a_page(page, tmp_path, request):
    with Reader(tmp_path, request.config.getoption("--full")) as reader:
        reader.type(BEFORE.get(page, ""))
        for block, next_block in pairwise([*(it for it in BLOCKS if it.page == page and is_step(it)), None]):
            reader.follow(block, next_block)


@pytest.mark.parametrize("block", [it for it in BLOCKS if it.words in CHECKS], ids=str)
def test_what_is_only_checked(block, tmp_path):
    file = tmp_path / f"block.{block.words.partition(' ')[0] or 'txt'}"
    file.write_text(block.text)
    CHECKS[block.words](file)


@pytest.mark.parametrize(
    "page", [*PAGES.values(), ROOT / "CHANGELOG.md", *sorted(ROOT.glob("examples/*/README.md"))], ids=lambda it: it.stem
)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_index_has_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?\.md)\)", text_of("README"), re.MULTILINE)
    assert sorted(ROOT / it for it in listed) == sorted(ROOT.glob("docs/**/*.md"))
    assert len(listed) == len(PAGES) - 1, "Tests find a page by its name, so no two may share one."


def test_every_page_that_a_file_names_exists():
    folders = ("src", "tests", "benchmarks", "conformance/differential")
    files = [it for folder in folders for kind in ("py", "yaml") for it in (ROOT / folder).rglob(f"*.{kind}")]
    named = {page for file in files for page in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text(encoding="utf-8"))}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []
