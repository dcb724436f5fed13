"""A configuration with any one value mutated gives a model that runs, or one of pylstm's errors."""

import copy
import io
import json
import zipfile

import numpy as np
import pytest

import pylstm
from tests.whole.cases import get_arrays
from tests.whole.test_saved import NAMES, SAVED

REPLACEMENT_VALUES = None, 0, -1, 2, 1.5, True, "", "x", [], [0], [1, 2], {}, {"class_name": "x"}
IGNORED_KEY_SUFFIXES = "initializer", "regularizer", "constraint", "dtype", "module", "registered_name", "build_config"


def iter_paths(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        if not str(key).endswith(IGNORED_KEY_SUFFIXES):
            yield (*path, key)
            yield from iter_paths(item, (*path, key))


def build_mutated_archive(members, config, path, value):
    parent = config = copy.deepcopy(config)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in (members | {"config.json": json.dumps(config)}).items():
            archive.writestr(name, data)
    return file.getvalue()


@pytest.mark.parametrize("name", NAMES)
def test_mutated_configuration_runs_or_raises_pylstm_error(name, count=40):
    with zipfile.ZipFile(SAVED / name / "model.keras") as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    config, x = json.loads(members["config.json"]), get_arrays(np.load(SAVED / name / "expected.npz"), "x")
    paths, rng, outcomes = list(iter_paths(config)), np.random.default_rng(0), set()
    for _ in range(count):
        path, value = paths[rng.integers(len(paths))], REPLACEMENT_VALUES[rng.integers(len(REPLACEMENT_VALUES))]
        try:
            outcomes.add(len(pylstm.load_model(build_mutated_archive(members, config, path, value)).predict_flat(x)[0]))
        except pylstm.Error:
            outcomes.add("rejected")
    assert outcomes == {len(x[0]), "rejected"}
