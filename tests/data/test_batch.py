import torch

from galore_fp8.data.batch import Batch


def test_a_document_ends_with_its_end_token_or_its_sequence():
    batch = Batch.of(torch.tensor([[5, 0, 5, 5, 0, 0, 5, 9], [5, 5, 5, 5, 5, 5, 0, 5]]), end_of_document=0)
    assert batch.offsets.tolist() == [0, 2, 5, 6, 7, 14]
    assert batch.padded(8).offsets.tolist() == [0, 2, 5, 6, 7, 14, 14, 14]
    assert batch.targets[0].tolist() == [0, 5, 5, 0, 0, 5, 9] and batch.counted == 14
