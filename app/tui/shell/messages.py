"""What the palette asks of the app."""

from dataclasses import dataclass

from textual.message import Message


@dataclass
class ModelChosen(Message):
    spec: str


@dataclass
class ChatChosen(Message):
    chat_id: int


@dataclass
class SettingChosen(Message):
    key: str
