"""Files in datasets on the Hugging Face hub."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from difftest.sources.entries import Unreadable

PUBLISHED = "hf://datasets/GPUMODE/backendbench_tests/operator_input_models_mapping.parquet"

_ADDRESS = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/(.*[^/])")


def download(address: str) -> Path:
    """The file's place in the hub's local cache, which is used as it is when the hub cannot be reached."""
    match = _ADDRESS.fullmatch(address)
    if match is None or ".." in match[3].split("/"):
        raise Unreadable("a file on the hub is written hf://datasets/OWNER/NAME/FILE, or .../NAME@REVISION/FILE")
    dataset, revision, file = match.groups()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    try:
        from huggingface_hub import constants, errors, hf_hub_download
    except ImportError:
        raise Unreadable("reading from the hub needs huggingface_hub: pip install huggingface_hub") from None
    constants.HF_HUB_DISABLE_TELEMETRY = True  # the variable is read only once, at the first import
    try:
        return Path(hf_hub_download(dataset, file, repo_type="dataset", revision=revision and unquote(revision)))
    except errors.LocalEntryNotFoundError:
        cause = f"{constants.ENDPOINT} cannot be reached and the file is not cached: download it, and give its path"
    except errors.EntryNotFoundError:
        cause = f"the dataset {dataset} has no file {file}"
    except errors.RevisionNotFoundError:
        cause = f"the dataset {dataset} has no revision {revision}"
    except errors.RepositoryNotFoundError:
        cause = f"there is no dataset {dataset}, or it needs a login ('hf auth login')"
    except Exception as error:  # the HTTP library, and so its errors, differ between versions of huggingface_hub
        cause = f"the download failed: {' '.join(str(error).split()) or type(error).__name__}"
    raise Unreadable(cause)
