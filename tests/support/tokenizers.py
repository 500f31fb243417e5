"""Small tokenizers of the two kinds that the families use, with special tokens at chosen ids."""

import json

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

_CORPUS = [
    "Describe what you see in this image in detail, and then answer the question.",
    "The user and the assistant talk about a red circle, a blue square and the Moon.\n\n",
]
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def byte_level(special, plain=()):
    def configure(tokenizer):
        tokenizer.normalizer = normalizers.NFC()
        bytes_as_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        split = pre_tokenizers.Split(Regex(_WORDS), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, bytes_as_letters])
        tokenizer.decoder = decoders.ByteLevel()

    return _build(configure, special, plain, pre_tokenizers.ByteLevel.alphabet(), [])


def sentencepiece(special, plain=()):
    """Llama's, or with <bos> Gemma's, which puts nothing before a text."""

    def configure(tokenizer):
        scheme = "first" if "<s>" in special else "never"
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        if "<s>" not in special:
            tokenizer.decoder = decoders.Sequence(steps)
            return
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
        start = [("<s>", special["<s>"])]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)

    return _build(configure, special, plain, [], [f"<0x{byte:02X}>" for byte in range(256)])


def _build(configure, special, plain, alphabet, fallback):
    trained = Tokenizer(models.BPE())
    configure(trained)
    size = 390 - len(fallback)
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    trained.train_from_iterator(_CORPUS, trainer)
    model = json.loads(trained.to_str())["model"]
    ordinary = iter([*fallback, *model["vocab"]])
    by_id = {number: token for token, number in special.items()}
    vocabulary = {by_id.get(n) or next(ordinary, f"w{n}"): n for n in range(max(by_id) + 1)}
    merges = [tuple(pair) for pair in model["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=bool(fallback)))
    configure(tokenizer)
    tokenizer.add_tokens([AddedToken(t, normalized=False, special=t not in plain) for t in special])
    return tokenizer
