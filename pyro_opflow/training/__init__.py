"""From example functions to the layers of a flow."""
