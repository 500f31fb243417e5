"""Keeps what transformers computes on real weights, which takes minutes, from run to run."""

import hashlib
import inspect
import pickle
from importlib.metadata import version

from vlmc.artifact.atomic import replacing
from vlmc_verify import reference


class RecordedReference(reference.Reference):
    """`snapshot` is a folder of the hub's cache, whose name is the checkpoint's commit."""

    def __init__(self, snapshot, cache):
        super().__init__(snapshot)
        libraries = [version(name) for name in ("transformers", "tokenizers", "torch", "pillow")]
        self.origin = snapshot.name, libraries, inspect.getsource(reference)
        self.cache = cache

    def run(self, messages, images, image_settings, max_tokens):
        pixels = [(image.size, hashlib.sha256(image.tobytes()).hexdigest()) for image in images]
        key = repr((self.origin, messages, pixels, image_settings, max_tokens))
        entry = self.cache / hashlib.sha256(key.encode()).hexdigest()
        if not entry.exists():
            with replacing(entry) as file:
                pickle.dump(super().run(messages, images, image_settings, max_tokens), file)
        return pickle.loads(entry.read_bytes())
