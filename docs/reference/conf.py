"""Sphinx's settings for the API reference. docs/api.md has the command that builds it."""

import gpusmo

project, release = "gpusmo", gpusmo.__version__
extensions = ["sphinx.ext.autodoc", "numpydoc"]
default_role = "literal"
html_show_copyright = False

autodoc_typehints = "none"  # the docstrings give the types
autodoc_default_options = {
    "members": True,
    "inherited-members": "BaseEstimator,object",
    # The first three are for the package's own use; scikit-learn documents the others.
    "exclude-members": "create_training_task, get_fitted_state, set_fitted_state, set_fit_request, "
    "set_score_request, set_output, get_metadata_routing",
}
numpydoc_show_class_members = False

# Among much else, a docstring must have an example and the parameters of its signature. It may
# start beside its quotes, and needs no extended summary or "See Also".
numpydoc_validation_checks = {"all", "GL01", "ES01", "SA01"}
# These have scikit-learn's own docstrings.
numpydoc_validation_exclude = {r"\.(fit_predict|fit_transform|get_feature_names_out)$"}
