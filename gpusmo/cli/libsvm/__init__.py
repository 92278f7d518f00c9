"""`gpusmo svm-train` and `gpusmo svm-predict`, which have the interface of LIBSVM's programs."""
