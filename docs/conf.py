"""`make docs` builds from the repository's root, so that links work there and here alike."""

project = "pyro_opflow"
root_doc = "docs/index"
include_patterns = ["*.md", "docs/*.md", "tutorials/*.ipynb", "pyro_opflow/datasets/NOTICE.md"]
extensions = ["myst_nb", "sphinx.ext.autodoc"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # The notebooks hold their outputs, and the tests run them.
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
default_role = "literal"
html_theme = "furo"
