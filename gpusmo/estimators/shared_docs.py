"""The numpydoc entries that several estimators, searches or methods share."""

from gpusmo.docstrings import create_docstring_filler
from gpusmo.kernels.formula import KERNELS

_KERNEL_NAMES = ", ".join(f'"{name}"' for name in KERNELS)

_PARAMETERS = {
    "C": """
        C : float, default=1.0
            The cost of a unit of error, above 0. A larger value fits the training rows more
            closely, and takes longer.""",
    "nu": """
        nu : float, default=0.5
            An upper bound on the fraction of training errors, and a lower bound on the fraction
            of support vectors. It is above 0 and at most 1.""",
    "epsilon": """
        epsilon : float, default=0.1
            Errors up to this size, in the units of the target, cost nothing.""",
    "kernel": f"""
        kernel : {{{_KERNEL_NAMES}}} or callable, default="rbf"
            "rbf" is ``exp(-gamma |x - y|^2)``, "linear" is ``x . y``, "poly" is
            ``(gamma x . y + coef0)^degree`` and "sigmoid" is ``tanh(gamma x . y + coef0)``.
            The last is not positive semi-definite, so its solution is only a stationary point.
            "laplacian" is ``exp(-gamma sum |x - y|)``, and "chi2", for data with no negative
            value, is ``exp(-gamma sum (x - y)^2 / (x + y))``. "tanimoto" is
            ``x . y / (x . x + y . y - x . y)``, and "minmax", for data with no negative value,
            is ``sum min(x, y) / sum max(x, y)``. Both are 1 for two rows of zeros.
            With "precomputed", X is the kernel matrix, with a column for each training row.
            A callable takes two collections of samples and returns their kernel matrix.""",
    "degree": """
        degree : int, default=3
            The power in the polynomial kernel.""",
    "gamma": """
        gamma : {"scale", "auto"} or float, default="scale"
            The factor in the kernel's formula; for "rbf", a larger one makes a narrower kernel.
            "scale" is ``1 / (n_features * X.var())`` and "auto" is ``1 / n_features``.
            For "laplacian" and "chi2", "scale" has ``X.std()`` in place of the variance.""",
    "coef0": """
        coef0 : float, default=0.0
            The constant in the polynomial and sigmoid kernels.""",
    "tol": """
        tol : float, default=1e-3
            The stopping tolerance. A problem is solved when its KKT gap, the largest violation of
            the optimality conditions by any pair of variables, is at most this.""",
    "shrinking": """
        shrinking : bool, default=True
            Accepted as in scikit-learn, where it affects only speed. It has no effect.""",
    "probability": """
        probability : bool, default=False
            Whether to calibrate probabilities on five folds, for ``predict_proba``.""",
    "class_weight": """
        class_weight : dict, "balanced" or None, default=None
            A multiplier of C for the rows of each class, by label. "balanced" makes it inversely
            proportional to the size of the class.""",
    "decision_function_shape": """
        decision_function_shape : {"ovr", "ovo"}, default="ovr"
            With more than two classes, whether ``decision_function`` has a column for each
            class or for each pair of classes. Training is always by pairs.""",
    "break_ties": """
        break_ties : bool, default=False
            Whether a tied vote goes to the class with the largest decision values, and not to
            the first. It needs ``decision_function_shape="ovr"``.""",
    "random_state": """
        random_state : int, RandomState or None, default=None
            Seeds the folds that calibrate probabilities, and the textbook solvers.""",
    "solver": """
        solver : {"batched", "platt", "simplified"}, default="batched"
            The last two are textbook algorithms, for study. They run on the CPU only.""",
    "cache_size": """
        cache_size : float or None, default=None
            A limit in MB on kernel values and scratch memory, in fitting and in predicting. None
            is 60% of the memory that is free.""",
    "verbose": """
        verbose : bool or int, default=False
            Whether to show a progress bar on standard error.""",
    "max_iter": """
        max_iter : int, default=-1
            The maximum number of iterations for each problem, or -1 for no limit. A fit that
            reaches it keeps its best model, and warns.""",
    "max_time": """
        max_time : float or None, default=None
            A time limit in seconds, after which the solver keeps its best model, and warns. It
            does not cover set-up, each problem's first working set or the assembly of the model,
            which are slow with many classes.""",
    "device": """
        device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
            Where to fit and predict. "auto" selects a GPU if one is available and the job is
            large enough to benefit. An explicitly requested GPU never falls back to the CPU.""",
    "n_jobs": """
        n_jobs : int or None, default=None
            CPU threads, counted as in joblib. None follows the current BLAS and joblib limits.""",
    "Cs": """
        Cs : sequence of float, default=(0.1, 1, 10, 100)
            The values of C to try.""",
    "gammas": """
        gammas : sequence of float or str, default=None
            The values of gamma to try: numbers, "scale" or "auto". None is 1/9, 1/3, 1, 3 and 9
            times "scale". Kernels that have no gamma ignore it.""",
    "epsilons": """
        epsilons : sequence of float, default=(0.1,)
            The values of epsilon to try.""",
    "nus": """
        nus : sequence of float, default=None
            The values of nu to try, which select ``NuSVC`` or ``NuSVR``. One that is infeasible for
            the classes of a split scores NaN, with a warning.""",
    "preprocessor": """
        preprocessor : transformer or None, default=None
            Any transformer or pipeline of them. A copy is fitted on the training rows of each
            fold, and X may be whatever it takes, such as text. It gets no sample weights.""",
    "params": """
        params : dict of lists, list of such dicts, or None, default=None
            Further values to try, such as ``{"kernel": ["linear", "rbf"]}``. A key is a parameter
            of the estimator, "preprocessor" or "preprocessor__NAME". Each dict is crossed with
            the values of C, gamma and epsilon, unless it lists its own.""",
    "cv": """
        cv : int, splitter or iterable of splits, default=5
            As in ``GridSearchCV``. A number of folds is stratified for classes.""",
    "scoring": """
        scoring : str, callable, list, dict or None, default=None
            Any scikit-learn scorer, or several. None is the estimator's ``score``.""",
    "refit": """
        refit : bool, str or callable, default=True
            Whether to fit the best candidate on all rows. With several scorers it names the one
            that ranks the candidates. A callable takes ``cv_results_`` and returns the index of
            the best candidate.""",
}

_ARGUMENTS = {
    "X": """
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, from NumPy, pandas, SciPy, CuPy or PyTorch, or as lists. For a precomputed
            kernel, the kernel values with each training row.""",
    "labels": """
        y : array-like of shape (n_samples,)
            The class of each row, as a number or a string.""",
    "targets": """
        y : array-like of shape (n_samples,)
            The real target of each row.""",
    "labels_or_targets": """
        y : array-like of shape (n_samples,)
            The class or the real target of each row.""",
    "training_weight": """
        sample_weight : array-like of shape (n_samples,), default=None
            A multiplier of the cost of each row's error. A weight of 0 excludes the row.""",
    "scoring_weight": """
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row in the score.""",
    "self": """
        object
            This estimator, fitted.""",
    "class_decisions": """
        array
            For two classes, (n_samples,) values that are positive for the second. For more,
            (n_samples, n_classes) scores, or with ``decision_function_shape="ovo"`` a column
            for each pair that is positive for its first class.""",
    "probabilities": """
        array of shape (n_samples, n_classes)
            A column for each of ``classes_``, in the array library of X.""",
}

_ATTRIBUTES = {
    "class_attributes": """
        classes_ : ndarray of shape (n_classes,)
            The labels, sorted.
        class_weight_ : ndarray of shape (n_classes,)
            The multiplier of C that ``class_weight`` gave each class.
        probA_, probB_ : ndarray of shape (n_problems,)
            The slope and offset of each pair's sigmoid; empty unless ``probability=True``.""",
    "model_attributes": """
        support_ : ndarray of shape (n_vectors,)
            The indices of the training rows that are support vectors.
        support_vectors_ : ndarray or sparse matrix of shape (n_vectors, n_features)
            Those rows; empty for a precomputed or callable kernel.
        n_support_ : ndarray
            The number of support vectors in each class, or one number if there are no classes.
        dual_coef_ : ndarray or sparse matrix of shape (max(1, n_classes - 1), n_vectors)
            The signed coefficients of the support vectors, in scikit-learn's layout.
        intercept_ : ndarray of shape (n_problems,)
            The constant in each decision function. There is a problem for each pair of classes,
            or a single one if there are no classes.
        coef_ : ndarray or sparse matrix of shape (n_problems, n_features)
            The weights of the features, for the linear kernel only.
        kkt_gap_ : ndarray of shape (n_problems,)
            The final KKT gap of each problem, including a bound on the rounding error of the
            kernel values. That bound is statistical: it has a safety factor over the largest
            error observed in tests, but is not a worst-case guarantee.
        dual_objective_ : ndarray of shape (n_problems,)
            The final value of each problem's dual objective, which the solver minimises.
        n_iter_ : ndarray of shape (n_problems,) or int
            The iterations of each problem: SMO's two-variable updates plus any Newton steps. It is
            an int if there are no classes.
        fit_status_ : int
            0 if every problem reached ``tol``, and otherwise 1.
        device_ : str
            Where the fit ran, such as "cpu" or "cuda:0".
        shape_fit_ : tuple of int
            The shape of the training data.""",
    "stack_attributes": """
        estimators_ : list of estimators
            Each target's model as an ordinary estimator. The list is rebuilt on each access.
        support_ : ndarray of shape (n_vectors,)
            The indices of the training rows that are a support vector for any target.
        support_vectors_ : ndarray or sparse matrix of shape (n_vectors, n_features)
            Those rows; empty for a precomputed or callable kernel.
        dual_coef_ : ndarray or sparse matrix of shape (n_targets, n_vectors)
            Their signed coefficients.
        coef_ : ndarray or sparse matrix of shape (n_targets, n_features)
            The weights of the features, for the linear kernel only.
        intercept_, kkt_gap_, dual_objective_, n_iter_ : ndarray of shape (n_targets,)
            The attributes of the same names in ``estimators_``. The bound on rounding error that
            ``kkt_gap_`` includes is statistical, not a worst-case guarantee.
        fit_status_ : int
            0 if every target reached ``tol``, and otherwise 1.
        device_ : str
            Where the fit ran, such as "cpu" or "cuda:0".""",
    "feature_attributes": """
        n_features_in_ : int
            The number of columns in the training data.
        feature_names_in_ : ndarray of shape (n_features,)
            Their names, if all were strings.""",
    "search_attributes": """
        cv_results_ : dict of ndarray
            The scores and times of each candidate, with the keys of ``GridSearchCV``.
        best_params_ : dict
            The parameters of the candidate with the best mean score.
        best_score_ : float
            That score. It is absent if ``refit`` is a callable.
        best_index_ : int
            That candidate's index in ``cv_results_``.
        best_estimator_ : estimator or Pipeline
            That candidate, fitted on all rows. It is absent if ``refit=False``. With a
            preprocessor, it is a pipeline with the steps "preprocessor" and "svm".
        refit_time_ : float
            The seconds that its fit took.
        n_iter_ : ndarray or int
            The iteration count of its fit.
        scorer_ : callable
            The scorer that ``scoring`` specifies.
        multimetric_ : bool
            Whether that scorer returns several scores.
        n_splits_ : int
            The number of splits.""",
}

fill_docstring = create_docstring_filler(_PARAMETERS | _ARGUMENTS | _ATTRIBUTES)
