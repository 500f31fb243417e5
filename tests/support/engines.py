"""Changes to an engine that tests need."""


def never_stopping(engine):
    """A random model may write its stop token at any time, and leave a test nothing to check."""
    text = engine.manifest.text.model_copy(update={"stop_tokens": ()})
    engine.manifest = engine.manifest.model_copy(update={"text": text})
    return engine
