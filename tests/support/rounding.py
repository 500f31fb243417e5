"""What rounding alone does to transformers: a yardstick that shares no code with the compiler."""

import torch

GROUP = 64


def rounded(x, top=127):
    """To `top` levels on each side of zero, in groups along the last axis."""
    groups = torch.nn.functional.pad(x, (0, -x.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-20) / top
    return ((groups / scales).round() * scales).flatten(-2)[..., : x.shape[-1]]


def error_of_rounding(reference, messages, tokens=32):
    """The logit error, as `verify` defines it, once the reference's matrices are rounded.

    It leaves the reference rounded.
    """
    expected = reference.run(messages, [], {}, tokens)
    for module in reference.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = rounded(module.weight.data)
    ids = torch.tensor([[*expected.tokens, *expected.answer[:-1]]])
    with torch.no_grad():
        logits = reference.model(input_ids=ids).logits[0, len(expected.tokens) - 1 :].numpy()
    return float(((logits - expected.logits).std(1) / expected.logits.std(1)).mean())
