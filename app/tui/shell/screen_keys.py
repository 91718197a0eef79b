"""Every screen that has keys, for the help, the settings and the check of a keymap.

It imports all of the screens, so it stays out of the first paint.
"""

from textual.dom import DOMNode
from textual.widgets import Input, TextArea

from redkiln.app.tui.keys.keymap import ScreenKeys
from redkiln.app.tui.screens.chat.dialogs import LineDialog
from redkiln.app.tui.screens.chat.lists import CodePageDialog, PersonaDialog
from redkiln.app.tui.screens.chat.messages import MessagePicker
from redkiln.app.tui.screens.chat.options import ChatOptionsDialog
from redkiln.app.tui.screens.chat.saved_chats import ChatListScreen
from redkiln.app.tui.screens.chat.screen import ChatScreen
from redkiln.app.tui.screens.doctor import DoctorScreen
from redkiln.app.tui.screens.help import HelpScreen
from redkiln.app.tui.screens.log import LogScreen
from redkiln.app.tui.screens.models.compare import CompareScreen
from redkiln.app.tui.screens.models.quants import QuantsScreen
from redkiln.app.tui.screens.models.screen import ModelsScreen
from redkiln.app.tui.screens.models.start import StartScreen
from redkiln.app.tui.screens.monitor import MonitorScreen
from redkiln.app.tui.screens.question import Question
from redkiln.app.tui.screens.rates import RatesScreen
from redkiln.app.tui.screens.server import ServerScreen
from redkiln.app.tui.screens.settings.editor import SettingEditor
from redkiln.app.tui.screens.settings.screen import SettingsScreen
from redkiln.app.tui.screens.setup import SetupScreen
from redkiln.app.tui.screens.tune import TuneScreen
from redkiln.app.tui.widgets.prompt import Prompt


def screen_keys(app: type[DOMNode]) -> tuple[ScreenKeys, ...]:
    """The app's own keys come first."""
    return (
        ScreenKeys(app),
        ScreenKeys(ChatScreen, (Prompt,)),
        ScreenKeys(LineDialog, (Input,)),
        ScreenKeys(ChatListScreen, (Input,)),
        ScreenKeys(MessagePicker),
        ScreenKeys(CodePageDialog),
        ScreenKeys(PersonaDialog),
        ScreenKeys(ChatOptionsDialog, (Input, TextArea)),
        ScreenKeys(CompareScreen),
        ScreenKeys(DoctorScreen),
        ScreenKeys(HelpScreen),
        ScreenKeys(LogScreen, (Input,)),
        ScreenKeys(ModelsScreen, (Input,)),
        ScreenKeys(MonitorScreen),
        ScreenKeys(QuantsScreen),
        ScreenKeys(Question),
        ScreenKeys(RatesScreen),
        ScreenKeys(ServerScreen),
        ScreenKeys(SettingEditor, (TextArea,)),
        ScreenKeys(SettingsScreen, (Input,)),
        ScreenKeys(SetupScreen),
        ScreenKeys(StartScreen),
        ScreenKeys(TuneScreen),
    )
