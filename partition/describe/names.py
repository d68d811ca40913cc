"""What the names of tables and columns say, in any of the usual conventions: `CustomerID`, `o_custkey`, `user_id`."""

import re
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

_KEY_WORDS = {"id", "key", "uuid", "guid", "uid", "code", "ref", "fk", "pk", "sk", "no", "nr", "num", "number", "via"}
_NATURAL_KEYS = {"sku", "isbn", "asin", "ean", "upc", "slug", "username", "iata", "ticker"}
_EDGE_ENDS = {"src", "dst", "source", "target", "destination", "from", "to", "node", "head", "tail"}
_GLUED_WORD = re.compile(r"(\w{3,}?)(timestamp|datetime|date|time|key|uuid|id|number|no|code)")
_TABLE_NOISE = {"tbl", "table", "dim", "fact", "fct", "stg", "raw", "nodes", "edges", "data", "dataset", "export"}

# A key may be named for the part that its row plays. These are the tables that each part suggests, likeliest first.
_STAFF = ("employee", "emp", "staff", "agent", "salesperson", "worker")
_USERS = ("user", "person", "member", "account", "customer", "client", "profile")
_STAFF_ROLES = {"rep", "manager", "mgr", "supervisor", "boss", "reports", "agent", "salesperson", "clerk", "cashier"}
_USER_ROLES = {
    *("by", "author", "owner", "creator", "assignee", "assigned", "reporter", "reviewer", "editor", "host", "guest"),
    *("sender", "recipient", "receiver", "buyer", "seller", "payer", "payee", "referrer", "inviter", "actor"),
    *("follower", "followee", "followed", "following", "friend"),
}
_OWN_TABLE_ROLES = {"parent", "reply", "previous", "prev", "predecessor", "root", "duplicate"}

_TIME_WORDS = {
    *("t", "ts", "time", "timestamp", "date", "datetime", "day", "dt", "dat", "at", "on", "when"),
    *("utc", "unix", "epoch", "datum", "fecha"),
}


class TimeRole(IntEnum):
    """What a column of times is named for. The earlier, the likelier that it says when a row came to exist."""

    OWN = 0  # date; order_date in the table orders
    CREATED = 1
    START = 2  # hire_date
    UNKNOWN = 3
    LATER = 4  # shipped_at
    PLANNED = 5  # due_date
    CHANGED = 6
    BIRTH = 7


_CHANGED = re.compile(r"updat|modif|^last|^latest")
# Of several roles that a name suggests, the first counts. Each pattern is matched at the start of every word.
_TIME_ROLES = {
    TimeRole.BIRTH: r"\w*birth|dob$|born|death|died|geburt|nacim|naiss",
    TimeRole.CHANGED: r"last|latest|chang|edit|touch|sync|refresh|etl$|load|ingest|import|extract|upd$|mod$|mtime",
    TimeRole.PLANNED: r"due|expir|requir|until|to$|thru|end|deadline|next|schedul|plan|estimat|expect|limit|commit",
    TimeRole.LATER: r"ship|deliver|return|clos|cancel|delet|complet|finish|paid|recei|approv|resolv|refund|confirm"
    r"|discontinu|terminat|churn|archiv|verif|discard|lock|reset|remember|current|first|left$|fulfil|settl",
    TimeRole.CREATED: r"creat|insert|regist|sign|join|plac|post|occur|add|sent|submit|purchas|log|record|ctime|since"
    r"|event|transact|enrol|order|sale|sold|book",
    TimeRole.START: r"start|begin|hir|releas|publi|open|found|launch|issu|pickup|from$|effective",
}


@dataclass(frozen=True)
class Name:
    """A name's words, in lower case and without numbers."""

    words: tuple[str, ...]

    @classmethod
    def of_table(cls, name: str) -> "Name":
        """Without its schema, and without words such as `tbl`."""
        words = _words_of(name.rpartition(".")[2]) or _words_of(name)
        return cls(tuple(word for word in words if word not in _TABLE_NOISE) or words)

    @classmethod
    def of_columns(cls, names: list[str]) -> dict[str, "Name"]:
        """Those of one table, without a short prefix that all of them have, as `o_` in `o_custkey`."""
        all_words = [_words_of(name) for name in names]
        prefixes = {words[0] if len(words) > 1 else "" for words in all_words}
        has_prefix = len(names) > 2 and len(prefixes) == 1 and 0 < len(min(prefixes)) <= 3
        return {name: cls(_unglued(words[has_prefix:])) for name, words in zip(names, all_words, strict=True)}

    @cached_property
    def subject(self) -> tuple[str, ...]:
        """The words but for one such as `id` at either end."""
        if self.words[-1:] and self.words[-1] in _KEY_WORDS:
            return self.words[:-1]
        return self.words[1:] if self.words[:1] in (("id",), ("fk",)) else self.words

    @property
    def is_key(self) -> bool:
        return self.subject != self.words or bool(_NATURAL_KEYS.intersection(self.words[-1:]))

    @property
    def is_edge_end(self) -> bool:
        """Whether it is like `src` or `node_1`, which say that a column is a key and not what it points at."""
        return len(self.subject) == 1 and self.subject[0] in _EDGE_ENDS

    @property
    def is_plural(self) -> bool:
        return bool(re.search(r"[^su]s$", "".join(self.words)))

    @cached_property
    def root(self) -> str:
        return root_of(self.words)

    @cached_property
    def endings(self) -> set[str]:
        """The roots of its last word, of its last two, and so on: `auth_user` may be called `user`."""
        return endings_of(self.words)

    @property
    def role_tables(self) -> tuple[str, ...]:
        """The roots of the tables that a key such as `support_rep_id` may point at, likeliest first."""
        words = set(self.subject[-1:] if self.is_key else self.words[-1:])
        words |= {"reports", "assigned"}.intersection(self.words[:1])
        if words & _STAFF_ROLES:
            return tuple(root_of((name,)) for name in (*_STAFF, *_USERS[:2]))
        return tuple(root_of((name,)) for name in (*_USERS, *_STAFF)) if words & _USER_ROLES else ()

    @property
    def names_own_table(self) -> bool:
        """Whether it is like `parent_id`."""
        return bool(_OWN_TABLE_ROLES.intersection(self.words)) and (self.is_key or self.words[-1] in ("parent", "to"))

    @property
    def has_time_word(self) -> bool:
        return bool(_TIME_WORDS.intersection(self.words) or re.search("creat|updat|modif", " ".join(self.words)))

    @property
    def has_date_word(self) -> bool:
        """Unlike `time`, these words never name a duration."""
        return self.words[-1:] in (("date",), ("datetime",), ("timestamp",), ("at",), ("on",))

    def time_role(self, table: "Name") -> TimeRole:
        """What it says about a row of `table`, if it is a column of times."""
        if _CHANGED.search(" ".join(self.words)):
            return TimeRole.CHANGED
        telling = [word for word in self.subject if word not in {*_TIME_WORDS, "of"} and not _is_about(word, table)]
        if not telling:
            return TimeRole.OWN
        for role, pattern in _TIME_ROLES.items():
            if any(re.match(pattern, word) for word in telling):
                return role
        return TimeRole.UNKNOWN


def root_of(words: tuple[str, ...]) -> str:
    """The words as one, with the same ending in the singular as in the plural."""
    text = "".join(words).replace("people", "person").replace("children", "child")
    return re.sub(r"y$", "i", re.sub(r"(?<=\w\w)[es]+$", "", text))


def endings_of(words: tuple[str, ...]) -> set[str]:
    return {root_of(words[start:]) for start in range(len(words))}


def abbreviates(short: str, long: str) -> bool:
    """Whether `short` has the first of the letters of `long`, and two or more of the others in order, as `dept` has."""
    return len(short) >= 3 and bool(re.match(".*".join(map(re.escape, short)), long))


def _words_of(name: str) -> tuple[str, ...]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name)
    return tuple(re.findall(r"[^\W\d_]+", spaced.casefold()))


def _unglued(words: tuple[str, ...]) -> tuple[str, ...]:
    """With a last word such as `orderdate` or `customerid` as two."""
    glued = _GLUED_WORD.fullmatch(words[-1]) if words and words[-1] not in _TIME_WORDS else None
    return (*words[:-1], *glued.groups()) if glued else words


def _is_about(word: str, table: Name) -> bool:
    """Whether a word names the table's rows, as `shipped` does those of `shipments`."""
    stem = "pay" if word == "paid" else re.sub(r"(ped|ed|ing|es?|s|y)$", "", word)
    return len(stem) >= 3 and any(each.startswith(stem) for each in table.words)
