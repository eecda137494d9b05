"""Both packages state the version of pyproject.toml. The Hub's copy of the kernels has no metadata to read it from."""

import re

import loss_head
import loss_head_adapters
from build_variants import ROOT


def test_both_packages_have_the_projects_version():
    [version] = re.findall(r'^version = "(.+)"$', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    assert (loss_head.__version__, loss_head_adapters.__version__) == (version, version)
