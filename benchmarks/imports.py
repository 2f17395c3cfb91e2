"""What the ranks' server imports, so that no contender is charged for its imports."""

import importlib
import os

os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_DATASETS_OFFLINE="1",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    LITDATA_DISABLE_VERSION_CHECK="1",
    AWS_EC2_METADATA_DISABLED="true",
)

from benchmarks.contenders import installed
from benchmarks.sections import SECTIONS  # noqa: F401

for module in ["torch._dynamo", "PIL.JpegImagePlugin", *(each.needs for each in installed())]:
    importlib.import_module("spdl.pipeline" if module == "spdl" else module)
