"""Imports that loading the hashing model triggers."""

import subprocess
import sys


def test_model_loading_does_not_import_numba():
    code = "import sys, smallobjdb.features.model as m; m.Model.load(m.DEFAULT_FILE); "
    code += "print({'numba', 'sklearn'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
