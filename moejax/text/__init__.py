"""Text to tokens and back."""

from moejax.text.chat import Message
from moejax.text.streaming import TextStream
from moejax.text.template import ChatTemplate
from moejax.text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "Message", "TextStream", "Tokenizer"]
