"""The names of the files that lie beside data and hold none. The reference lists them."""

import re

_NAMES = (
    r"(readme|licen[cs]e|copying|notice|citation|changelog)(\.(md|rst|txt|cff))?",
    r"(md5|sha\d+|check)sums?(\.txt)?|.+\.(md5|sha\d+|crc|tar\.idx)",
    r"_success|_(common_)?metadata|_(started|committed)_\d+|.+_\$folder\$",
    r"(dataset_infos?|dataset_dict|info|meta|metadata|index|manifest|config|schema|stats|sizes)\.json",
    r"index\.html|thumbs\.db|desktop\.ini|seqloader-index\.npz(\.\d+\.part)?",
)
_NOT_DATA = re.compile("|".join(_NAMES), re.IGNORECASE)


def is_not_data(name: str) -> bool:
    return _NOT_DATA.fullmatch(name) is not None
