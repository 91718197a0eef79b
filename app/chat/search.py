"""Finding chats by the words in them."""

import re
import sqlite3
import unicodedata
from collections import Counter, defaultdict
from dataclasses import replace

from redkiln.app.chat.records import ChatSummary, one_line

_MOST_TERMS = 12
_EXCERPT_LEAD, _EXCERPT_LENGTH = 24, 160
# Thai to Myanmar, Khmer, kana and Han: with no spaces between words, the index holds whole sentences.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")
_FOUND = "SELECT messages.chat, messages.id FROM words JOIN messages ON messages.id = words.rowid WHERE "


def search_terms(text: str) -> list[str]:
    """Words, and phrases in double quotes."""
    parts = re.findall(r'"([^"]+)"|([^\s"]+)', text.replace("\0", " ").encode(errors="replace").decode())
    return [term for phrase, word in parts if (term := phrase.strip() or word)][:_MOST_TERMS]


def matching(
    connection: sqlite3.Connection, chats: list[ChatSummary], terms: list[str], limit: int | None
) -> list[ChatSummary]:
    """Those in which every term starts a word, or is in the title. Chats found by their title come first."""
    hits: defaultdict[int, Counter[int]] = defaultdict(Counter)
    titles = {chat.id: _plain(chat.title) for chat in chats}
    wanted = [_plain(term) for term in terms]
    for term, plain in zip(terms, wanted, strict=True):
        found = set()
        for chat_id, message_id in _messages_with(connection, term):
            hits[chat_id][message_id] += 1
            found.add(chat_id)
        chats = [chat for chat in chats if chat.id in found or plain in titles[chat.id]]
    chats.sort(key=lambda chat: not all(plain in titles[chat.id] for plain in wanted))
    return [_with_excerpt(connection, chat, hits[chat.id], terms) for chat in chats[:limit]]


def _messages_with(connection: sqlite3.Connection, term: str) -> sqlite3.Cursor:
    if re.fullmatch(r"\w(.*\w)?", term) and term.strip("_") and not _UNSPACED.search(term):
        return connection.execute(_FOUND + "words MATCH ?", (f'"{term}"*',))
    # The index knows no signs, so C++ or an emoji is looked for in the text itself.
    return connection.execute(_FOUND + "instr(lower(body), lower(?))", (term,))


def _with_excerpt(
    connection: sqlite3.Connection, chat: ChatSummary, hits: Counter[int], terms: list[str]
) -> ChatSummary:
    if not hits:
        return chat
    message_id = max(hits, key=lambda one: (hits[one], one))
    body = connection.execute("SELECT body FROM words WHERE rowid = ?", (message_id,)).fetchone()[0]
    place = re.search("|".join(map(re.escape, terms)), body, re.IGNORECASE)
    start = max(place.start() - _EXCERPT_LEAD, 0) if place else 0
    if place and start:  # at a word's start, where there is one
        start = max(start, body.find(" ", start, place.start()) + 1)
    excerpt = "…" * bool(start) + one_line(body[start : start + 8 * _EXCERPT_LENGTH], _EXCERPT_LENGTH)
    return replace(chat, excerpt=excerpt, message_id=message_id)


def _plain(text: str) -> str:
    """Without case and accents, as in the index."""
    if text.isascii():
        return text.lower()
    return "".join(sign for sign in unicodedata.normalize("NFD", text.casefold()) if not unicodedata.combining(sign))
