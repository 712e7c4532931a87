"""Text to tokens and back."""

from moejax.text.streaming import TextStream
from moejax.text.template import ChatTemplate, Message
from moejax.text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "Message", "TextStream", "Tokenizer"]
