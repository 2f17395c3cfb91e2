"""Keep the credentials of a URL and of `storage_options` out of all that is shown or stored."""

import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote, unquote

_URL = re.compile(r"[a-zA-Z][\w+.-]+(::[\w+.-]+)*://")
# A password may hold a slash or an @. Without one, the name is a token on the web, but a
# container on Azure.
_USER = re.compile(r"(?<=://)[^/:@?]*:(?!\d+(?:/|\?|$))[^@]*@(?:[^/@?]*@)*")
_WEB_USER = re.compile(r"(?<=://)[^/?]*@")
# Elsewhere than on the web, a bare question mark is a wildcard.
_QUERY, _WEB_QUERY = re.compile(r"\?[\w.-]+=.*", re.S), re.compile(r"[?#].*", re.S)
_SECRET_OPTION = re.compile(r"(?i)key|secret|token|pass|auth|cred|sas|sig|cookie|header|connection")
# The only options whose text is stored. Any other may be a secret under a name of its own.
_PUBLIC_OPTION = re.compile(
    r"(?i)(\w+_)?(url|endpoint|host|region(_name)?|location|project|profile(_name)?|protocol|style"
    r"|mode|type|version)|account_name|user(name)?|org|repo|ref|revision|sha|fo|cache_storage|verify"
)
_LOGINS = ("anon", "google_default", "cloud")  # what gcsfs takes in place of a token
_SHORTEST = 4
QUERY = "the URL's query"


def is_url(location: str) -> bool:
    return bool(_URL.match(location)) and not location.startswith("file://")


def _patterns(link: str) -> tuple[re.Pattern[str], ...]:
    return (_USER, _WEB_USER, _WEB_QUERY) if link.lower().startswith("http") else (_USER, _QUERY)


def split_link(link: str) -> tuple[str, str, str]:
    """Return a URL's scheme and user, its host and path, and its query.

    >>> split_link("ftp://me:p*ss@host/part-?.csv?sig=1")
    ('ftp://me:p*ss@', 'host/part-?.csv', '?sig=1')
    """
    link = link if "://" in link else f"{link}://"
    *users, query = _patterns(link)
    found = (user.search(link) for user in users)
    start = max([link.index("://") + 3, *(user.end() for user in found if user)])
    stop = asked.start() if (asked := query.search(link, start)) else len(link)
    return link[:start], link[start:stop], link[stop:]


def without_secrets(url: str) -> str:
    """Return a URL, or a chain of them, without passwords, tokens and signed queries.

    >>> without_secrets("zip://a.csv::https://me:secret@host/a.zip?token=secret")
    'zip://a.csv::https://host/a.zip'
    >>> without_secrets("abfss://box@account/part-?.csv?sig=secret")
    'abfss://box@account/part-?.csv'
    """
    links = []
    for link in url.split("::"):
        for pattern in _patterns(link):
            link = pattern.sub("", link, count=1)
        links.append(link)
    return "::".join(links)


def storable(url: str, storage: Mapping[str, object]) -> tuple[str, dict[str, object], set[str]]:
    """Return what a pickle may hold of both, and what that leaves out.

    >>> storable("s3://box/a.csv", {"anon": False, "client_kwargs": {"aws_session_token": "x"}})
    ('s3://box/a.csv', {'anon': False, 'client_kwargs': {}}, {"storage_options' aws_session_token"})
    """
    withheld: set[str] = set()

    def of_url(text: str) -> str:
        if any(split_link(link)[2] for link in text.split("::")):
            withheld.add(QUERY)
        elif without_secrets(text) != text:
            withheld.add("the URL's password")
        return without_secrets(text)

    def of_options(options: Mapping[str, object]) -> dict[str, object]:
        kept: dict[str, object] = {}
        for key, value in options.items():
            is_secret = _SECRET_OPTION.search(str(key))
            is_public = _PUBLIC_OPTION.fullmatch(str(key))
            if key == "params":
                withheld.add(QUERY)
            elif value is None or isinstance(value, bool if is_secret else (int, float)):
                kept[key] = value
            elif isinstance(value, Mapping) and not is_secret:
                kept[key] = of_options(value)
            elif isinstance(value, str) and (is_public or value in _LOGINS):
                kept[key] = of_url(value) if is_url(value) else value
            else:
                withheld.add(f"storage_options' {key}")
        return kept

    return of_url(url), of_options(storage), withheld


def scrubbed(text: str, url: str, storage: Mapping[str, object]) -> str:
    """Return a library's message without them, also those of a URL to which it was redirected."""
    text = text.replace(url, without_secrets(url))
    text = re.sub(r"\w+://[^\s'\"]+", lambda found: without_secrets(found[0]), text)
    secrets = set(_option_values(storage, False))
    for link in url.split("::"):
        for found in filter(None, (pattern.search(link) for pattern in _patterns(link))):
            whole = found[0].strip("?@")
            secrets |= {whole, whole.partition("/")[0]}  # where a library takes the host to end
            secrets |= {part.split("=", 1)[-1] for part in re.split("[&:/]", whole)}
    spellings = {form for s in secrets for form in (s, unquote(s), quote(s, ""), repr(s)[1:-1])}
    for secret in sorted(spellings, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "***")
        elif secret:  # too short to look for, unless it is quoted
            text = text.replace(f"'{secret}'", "'***'")
    return text


def _option_values(value: object, is_secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, held in value.items():
            yield from _option_values(held, is_secret or bool(_SECRET_OPTION.search(str(key))))
    elif isinstance(value, list | tuple):
        for held in value:
            yield from _option_values(held, is_secret)
    elif is_secret and isinstance(value, str | bytes):
        text = value if isinstance(value, str) else value.decode("latin-1")
        yield from (text, *text.split()[1:])  # "Bearer abc"
