"""The Gauss-Newton solver of a template: the linear map from a patch's edge field to the homography that displaces it.

It depends on the template alone (the inverse compositional method of Baker and Matthews), so it is worked out once.
"""

import numpy as np

from smallobjdb.jit import kernel
from smallobjdb.matching.edge_fields import BORDER, Doubles, Floats, dot

TERMS = 8  # of a homography, row by row
DAMPING = 0.03  # regularises directions that the edges do not constrain, such as translation along a stripe
PERSPECTIVE_DAMPING = 0.3  # small objects show little perspective, and false candidates would overfit it


@kernel
def compute_jacobian(field: Floats, stride: int, window: Floats, u: Floats, v: Floats) -> tuple[Floats, Doubles]:
    """Return the (8, len(field)) Jacobian of a pooled field by the homography, and the damped normal matrix.

    All the arguments are pooled. Sample i lies at u[i], v[i], in cells.
    """
    size, jacobian = len(window), np.zeros((TERMS, len(field)), np.float32)
    columns, rows, unweighted = 2 * (stride - BORDER), 2 * (size // stride - BORDER), np.empty(size, np.float32)
    for start in range(0, len(field), size):
        for i in range(size):
            unweighted[i] = field[start + i] / (window[i] + np.float32(1e-6))
        for i in range(size):
            if abs(u[i]) < columns / 2 - 2 and abs(v[i]) < rows / 2 - 2:
                x, y = (
                    (unweighted[i + 1] - unweighted[i - 1]) * window[i] / 4,
                    (unweighted[i + stride] - unweighted[i - stride]) * window[i] / 4,
                )
                inward, at = -(x * u[i] + y * v[i]), start + i
                jacobian[0, at], jacobian[1, at], jacobian[2, at] = x * u[i], x * v[i], x
                jacobian[3, at], jacobian[4, at], jacobian[5, at] = y * u[i], y * v[i], y
                jacobian[6, at], jacobian[7, at] = inward * u[i], inward * v[i]
    normal = np.empty((TERMS, TERMS))
    for term in range(TERMS):
        derivative = jacobian[term]
        projection = np.float32(dot(derivative, field))  # projected out, so that a contrast change causes no step
        for i in range(len(field)):
            derivative[i] -= projection * field[i]
        for other in range(term + 1):
            normal[term, other] = normal[other, term] = dot(derivative, jacobian[other])
    mean_curvature, uu, vv = (normal[2, 2] + normal[5, 5]) / 2 + 1e-9, columns**2 / 12, rows**2 / 12
    for term in range(TERMS):
        moment = uu if term % 3 == 0 else vv if term % 3 == 1 else 1.0
        normal[term, term] += mean_curvature * moment * (DAMPING if term < 6 else PERSPECTIVE_DAMPING * (uu + vv))
    return jacobian, normal


@kernel
def accumulate_solver(inverse: Doubles, jacobian: Floats, solver: Floats) -> None:
    """Add inverse @ jacobian to `solver`, without the overhead of BLAS threads."""
    for term in range(TERMS):
        for other in range(TERMS):
            weight, derivative, row = np.float32(inverse[term, other]), jacobian[other], solver[term]
            for i in range(len(row)):
                row[i] += weight * derivative[i]
