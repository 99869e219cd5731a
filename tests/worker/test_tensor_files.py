import torch

from difftest.inputs import copies
from difftest.worker.tensor_files import load, save


def test_tensors_keep_their_layout_and_what_they_share(tmp_path):
    base = torch.arange(24, dtype=torch.int32).view(4, 6)
    sent = [base[1:, ::2], base.view(torch.uint8), base.clone(), torch.empty(0, 3), torch.tensor([1j]).conj()]
    save({"tensors": sent}, tmp_path / "parcel")
    got = load(tmp_path / "parcel")["tensors"]
    for before, after in zip(sent, got, strict=True):
        assert (after.stride(), after.storage_offset()) == (before.stride(), before.storage_offset())
        assert torch.equal(before, after)
    addresses = [tensor.untyped_storage().data_ptr() for tensor in got]
    assert addresses[0] == addresses[1] != addresses[2]
    assert got[2].untyped_storage().nbytes() == 96


def test_empty_tensors_share_no_storage_once_loaded(tmp_path):
    save([torch.empty(0, 4, dtype=torch.float16), torch.empty(0, dtype=torch.int64)], tmp_path / "draw")
    assert [tensor.dtype for tensor in copies(load(tmp_path / "draw"))] == [torch.float16, torch.int64]
