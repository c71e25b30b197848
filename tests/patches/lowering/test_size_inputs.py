import torch
import transformers
from support.harness import DEVICE, OPTIONS, seen


def test_an_encoder_with_dynamic_ids_and_a_mask():
    sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 32}
    config = transformers.RobertaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.RobertaModel(config).to(DEVICE).eval()
    torch._dynamo.reset()
    options = OPTIONS | {"pass_through_build_failures": True}
    compiled = torch.compile(model, backend="torch_tensorrt", options=options, dynamic=True)
    for length in (5, 9):
        ids = torch.randint(3, 99, (3, length), device=DEVICE)
        batch = {"input_ids": ids, "attention_mask": (ids > 20).long()}
        torch.testing.assert_close(compiled(**batch)[0], model(**batch)[0], rtol=0, atol=0.02)
    assert "cumsum" in seen.converted
