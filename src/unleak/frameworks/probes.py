"""What `unleak fix` needs from the readers, to write an edit and to check that it changes no result."""

from unleak.frameworks import READERS
from unleak.frameworks.cures import CURE_MODULES
from unleak.frameworks.reader import Figure

__all__ = ["Figure"]

# The modules that an edit may have to import, by their usual aliases.
MODULES = CURE_MODULES | {alias: name for reader in READERS for alias, name in reader.vocabulary.modules.items()}
GRADIENT_WORDS = tuple(word for reader in READERS for word in reader.vocabulary.gradient_words)
PROBES = {reader.module: reader.probe for reader in READERS if reader.probe}
