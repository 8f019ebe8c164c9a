"""Images: `ImageFolder`, `Decode`, `cache_images`, and torchvision's objects by the batch.

It needs the extra `vision`. The core imports it once it meets one of torchvision's objects.
"""

from seqloader.base.messages import import_extra

import_extra("torchvision", "vision", "seqloader.vision")

# These register their handlers.
from seqloader.vision import datasets, exact, tracing, transforms, tv_tensors  # noqa: E402, F401
from seqloader.vision.decode import Decode  # noqa: E402
from seqloader.vision.image_folder import ImageFolder  # noqa: E402
from seqloader.vision.image_lists import cache_images  # noqa: E402

__all__ = ["Decode", "ImageFolder", "cache_images"]

# As pickles and fingerprints name them.
Decode.__module__ = ImageFolder.__module__ = cache_images.__module__ = __name__
