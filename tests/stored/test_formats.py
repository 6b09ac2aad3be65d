"""What an earlier release stored opens whole, and its commands still work.

The files here were written by releases, and are never edited."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
from support import released

from guarded_vllm.state.folder import Folder
from guarded_vllm.state.instance_files import InstanceFiles

STORED = Path(__file__).parent / "format-1"
RELEASES = [Path(__file__).parent / each for each in ("b2d56f4", "6cfd14e")]


def is_within(old, new):
    if isinstance(old, dict):
        return all(key == "format" or is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


@pytest.mark.parametrize(
    "folder",
    [STORED, *(each / "state" for each in RELEASES)],
    ids=["format-1", *(each.name for each in RELEASES)],
)
def test_every_stored_value_is_read(folder):
    records = InstanceFiles(Folder(folder), pytest.fail, read_only=True)
    files = [
        records.status(),
        records.learned(),
        records.measured(),
        *records.all_processes(),
        *map(records.incident, records.incident_ids()),
    ]
    assert {file.path for file in files} == set(folder.rglob("*.json"))
    for file in files:
        assert is_within(json.loads(file.path.read_text()), asdict(file.load()))


def test_the_commands_options_fields_and_metrics_of_each_release_are_still_there(site):
    seen = released.tour(site)
    for release in RELEASES:
        then = json.loads((release / "tour.json").read_text())
        missing = {label: set(facts) - seen.get(label, set()) for label, facts in then.items()}
        assert {label: facts for label, facts in missing.items() if facts} == {}


@pytest.mark.parametrize("release", RELEASES, ids=lambda each: each.name)
def test_a_releases_folder_and_profile_serve_with_what_was_learned(site, release):
    shutil.copytree(release / "state", site.state)
    guard = site.serving(*released.launch(site))
    assert guard.events("ready")[0]["remedies"] == ["no-gremlins"]
    assert len(site.json("incidents")["incidents"]) == len(list(release.glob("state/incidents/*"))) > 0


@pytest.mark.quick
def test_the_same_launch_still_finds_its_remedy_and_its_measurement(site):
    shutil.copytree(STORED, site.state)
    guard = site.serving("m", "-tp", 2)
    assert guard.events("ready")[0]["remedies"] == ["no-flashinfer-sampler"]
    assert site.json("plan", *site.launch, "m", "-tp", 2)["fallbacks"][0]["measured"]["starts"]
    assert "Request   sha256" in site.run("incidents", "20261225-120951.2").stdout
