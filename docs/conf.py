"""The Sphinx configuration behind `make docs`."""

project = "Sepset"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = "Sepset"
html_show_copyright = False
templates_path = ["_templates"]

myst_heading_anchors = 4
default_role = "code"  # docstrings put code in single backticks, as the Markdown pages do

autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the Parameters sections give the types
autosummary_ignore_module_all = False
napoleon_google_docstring = False
# Types such as "name or list of names" are prose, so they are rendered without cross-references.
napoleon_use_param = False
napoleon_use_keyword = False
napoleon_use_rtype = False
napoleon_custom_sections = [("Attributes", "params_style")]
