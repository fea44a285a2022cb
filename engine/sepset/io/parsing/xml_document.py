"""XML parsing that expands no entities, fetches no resources, and reports the line of any element."""

import codecs
import re
from collections.abc import Callable
from xml.etree.ElementTree import Element, ParseError, XMLParser
from xml.parsers import expat

from sepset.errors import FormatError
from sepset.io.parsing.float_parsing import may_underflow
from sepset.io.parsing.limits import MAX_XML_TAGS
from sepset.io.parsing.network_builder import NetworkBuilder
from sepset.utils.files import ENCODING_ADVICE, decode

_DOCTYPE = re.compile(rb"<!DOCTYPE[^\[>]*+(?:\[[^\]]*+\]\s*+)?>")
_COMMENT_OR_CDATA = re.compile(rb"<!(?:\[CDATA\[.*?(?:\]\]>|\Z)|--.*?(?:(-->)|\Z))", re.DOTALL)
_LONG_NAMESPACE = re.compile(rb"""xmlns(?:[^\s=<]{200}|[^\s=<]*+\s*+=\s*+(?:"[^"]{200}|'[^']{200}))""")
_TAG_LIMIT_MESSAGE = f"it has over {MAX_XML_TAGS:,} tags, the limit for XML. Use the format sepset."


class XmlDocument:
    """The element tree of an XML file.

    If the root element does not have exactly the expected tag, namespaces are removed from all tags, and tags and
    attribute names are converted to the letter case of `root_tag`.

    Parameters
    ----------
    content : bytes
        The content of the file.
    root_tag : str
        The expected tag of the root element, all in upper case or all in lower case.

    Attributes
    ----------
    root : xml.etree.ElementTree.Element
        The root element.

    Raises
    ------
    FormatError
        If the file is not well-formed, declares an entity, exceeds a size limit or has a different root element.
    """

    def __init__(self, content: bytes, root_tag: str) -> None:
        if b"\0" in content:
            decode(content)  # This raises an error that names the encoding as the cause.
        # An editor that adds a byte-order mark saves as UTF-8, even if the XML declaration names another encoding.
        self._encoding = "utf-8" if content.startswith(codecs.BOM_UTF8) else None
        self._content = content.removeprefix(codecs.BOM_UTF8)
        self._parser_input = self._content.lstrip()
        if _exceeds_tag_limit(content):
            raise self._create_line_error(1, _TAG_LIMIT_MESSAGE)
        if not self._parser_input.isascii():
            self._parser_input = _COMMENT_OR_CDATA.sub(_clear_comment, self._parser_input)
        if b"<!DOCTYPE" in self._parser_input:
            self._remove_doctype()
        namespace_match = _LONG_NAMESPACE.search(self._parser_input)
        if namespace_match:  # Every tag would store a copy of the namespace.
            self._reject_substring(
                namespace_match[0], "the name of its namespace is too large. Remove the xmlns attribute."
            )
        self.root = self._parse_tree()
        if self.root.tag != root_tag:
            self._normalize_tags(str.upper if root_tag.isupper() else str.lower)
        if self.root.tag != root_tag:
            raise self.create_error(self.root, f"the root element is <{self.root.tag}>, but must be <{root_tag}>.")

    def create_builder(self) -> NetworkBuilder:
        """Create a builder for the network in this document.

        Returns
        -------
        NetworkBuilder
            An empty builder whose locations are elements of the document.
        """
        return NetworkBuilder(self.create_error, may_underflow(self._parser_input.decode("latin-1")))

    def create_error(self, element: Element, message: str) -> FormatError:
        """Create an error that names the line of an element.

        The element tree stores no line numbers, so this method parses the document again.

        Parameters
        ----------
        element : xml.etree.ElementTree.Element
            An element of the document.
        message : str
            The description of the error.

        Returns
        -------
        FormatError
            The error, for the caller to raise.
        """
        parser = expat.ParserCreate(self._encoding)
        line_numbers = []
        parser.StartElementHandler = lambda *_: line_numbers.append(parser.CurrentLineNumber)
        parser.Parse(self._parser_input, True)
        element_index = list(self.root.iter()).index(element)
        return self._create_line_error(line_numbers[element_index], message)

    def _create_line_error(self, line_number: int, message: str) -> FormatError:
        """Create an error for a line of the parser's input, which omits the file's leading whitespace."""
        leading_whitespace_length = len(self._content) - len(self._content.lstrip())
        skipped_line_count = self._content[:leading_whitespace_length].count(b"\n")
        return FormatError(f"line {skipped_line_count + line_number}: {message}")

    def _reject_substring(self, substring: bytes, message: str) -> None:
        """Raise FormatError with `message` if the document contains `substring`."""
        offset = self._parser_input.find(substring)
        if offset >= 0:
            raise self._create_line_error(self._parser_input.count(b"\n", 0, offset) + 1, message)

    def _remove_doctype(self) -> None:
        """Remove the DOCTYPE, whose entities and default attributes could expand a few bytes without limit."""
        self._reject_substring(
            b"<!ENTITY", "it declares an XML entity, which could expand without limit. Replace it with its text."
        )
        match = _DOCTYPE.match(self._parser_input, self._parser_input.index(b"<!DOCTYPE"))
        if match:
            line_feeds = b"\n" * match[0].count(b"\n")
            self._parser_input = self._parser_input.replace(match[0], line_feeds, 1)
        self._reject_substring(b"<!DOCTYPE", "its DOCTYPE is malformed or repeated. Remove it.")

    def _parse_tree(self) -> Element:
        parser = XMLParser(encoding=self._encoding)
        try:
            parser.feed(self._parser_input)
            return parser.close()
        except ParseError as error:
            message = f"it is not well-formed XML: {expat.ErrorString(error.code)}."
            raise self._create_line_error(error.position[0], message + self._get_syntax_advice()) from None
        except (ValueError, LookupError) as error:
            raise self._create_line_error(1, f"its encoding cannot be read: {error}. {ENCODING_ADVICE}") from None

    def _get_syntax_advice(self) -> str:
        if self._parser_input.startswith(b"<?XML"):
            return " It starts with <?XML in upper case, as the old dialect of JavaBayes does. Save it as BIF instead."
        if self._parser_input.isascii():
            return ""
        return f" If it is not in the encoding that it declares: {ENCODING_ADVICE}"

    def _normalize_tags(self, convert_case: Callable[[str], str]) -> None:
        for element in self.root.iter():
            local_name = element.tag.rpartition("}")[2]
            element.tag = convert_case(local_name)
            element.attrib = {convert_case(name): value for name, value in element.items()}


def encode_xml_lines(lines: list[str]) -> bytes:
    """Join lines of XML into the content of a file that `XmlDocument` can read.

    Parameters
    ----------
    lines : list of str
        The lines, which must declare no namespace. Any text that resembles such a declaration is escaped.

    Returns
    -------
    bytes
        The content, in UTF-8.

    Raises
    ------
    FormatError
        If the content has more tags than a reader accepts.
    """
    content = "\n".join([*lines, ""]).replace("xmlns", "&#120;mlns").encode()
    if _exceeds_tag_limit(content):
        raise FormatError(_TAG_LIMIT_MESSAGE)
    return content


def _exceeds_tag_limit(content: bytes) -> bool:
    return len(content) > MAX_XML_TAGS and content.count(b"<") > MAX_XML_TAGS


def _clear_comment(match: re.Match[bytes]) -> bytes:
    """Keep only the line feeds of a complete comment, whose bytes may be invalid in the file's encoding."""
    if not match[1]:
        return match[0]
    return b"<!--" + b"\n" * match[0].count(b"\n") + b"-->"
