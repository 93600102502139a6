"""The numbers that steer a verdict, each with its reason. After a change, run both detection benchmarks.

A *rounding* is the unit roundoff of the type that a layer computes in. Errors are root mean squares.
"""

from gradlab.report import steps

# Own error

LIMIT = steps.LIMIT  # this and LARGE_SHARE are also needed to read a report, so they stand there
PLAINLY_SOUND = LIMIT / 4  # budgets without perturbation. Below this, perturbing could not change the verdict
HALF_ELEMENT_LIMIT = (
    32.0  # one element of millions is unlucky by 6 standard deviations, on top of those 3 or so
)
SINGLE_ELEMENT_LIMIT = (
    64.0  # half types round once, after float32 arithmetic. In float32 every inner step rounds
)
LONGEST_SUM = 65_536  # terms. Libraries add longer sums in blocks, so the error grows no further
PERTURBATIONS = (
    5  # one draw can miss a small tensor's sensitivity by 3 times; the largest of five seldom does
)
KINK_PROBES = 3  # each crosses a given kink with even odds or better
LIBRARY_SLACK = (
    2.0**-13
)  # float32 library ops round their own constants. This is still below any half rounding
QUANTISED = 2.0**-8  # the rounding of a layer with quantised weights, whose kernel may put its input in int8

# A share of the value

LARGE_SHARE = steps.LARGE_SHARE
USELESS = 0.5  # as much error as value. A feed so far from the reference's shows an earlier fault
NEXT_TO_ZERO = 1e-4  # of what one rounding moves it by: the value is zero in exact arithmetic
FEWEST_ELEMENTS = 4  # fewer sums than this may all come near zero by chance
LEAST_GAIN = 32  # five bits lost in one layer. Norms and softmaxes of ordinary data lose up to three
HARMLESS_GRADIENT = 0.01  # of all gradients' norm. An optimizer's own noise is far larger

# Stored values

STORED_ROUNDINGS = 64  # rounding its weights costs an ordinary layer 1, and rotary rates 25 at 512 positions
STORED_LEAST = 0.02  # in float16, 64 roundings are 3%. This keeps float32 from alarms that harm nothing

# A constant factor

LEAST_SLOPE = 0.05  # roundings. Below this, rounding to nearest is itself biased on real data
LIBRARY_SLOPE = 0.5  # roundings. Tensor cores truncate their sums, and fused attention shows a bias of 0.13
SIGNIFICANT = 8.0  # standard errors: never by chance, over all the tensors of a large model
FEWEST_GROUPS = 4  # rows or channels, to estimate a standard error from

# Finite differences

FINE_STEPS = (1e-6, 1e-7, 1e-8)  # relative. Between float64's rounding and the function's curvature
FINE_TOLERANCE = 1e-5  # of the slope's usual size; well above constants that are written to eight digits
COARSE_STEPS = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)  # for layers that round to float32 where it cannot be lifted
COARSE_TOLERANCE = 1e-2  # what those steps can tell
DOUBTFUL = 1e-4  # a gap too small to prove anything, and too large for float32's rounding
DIRECTIONS = 8  # after a doubt. A random one may lie nearly square to the rule's error
NUDGE = 1e-3  # relative. It leaves ties and zeros by more than any fine step
POLE = 1e3  # times steeper than nearby. Rules clamp the gradient there on purpose
SECOND_TOLERANCE = 1e-3  # differences of gradients have less room between rounding and curvature

# Range

MOSTLY_LOST, PARTLY_LOST = 0.5, 0.1  # of the squared norm that became zero: an error, and a warning
FLOAT64_NOISE = 1e-14  # what float64 leaves of a gradient that is zero in exact arithmetic
VANISHED = 1e-10  # a layer that passes on less of its gradient has stopped it, in any precision
LITTLE_HEADROOM = 4  # times below the largest number. Activations vary so much from batch to batch
MASKED_SCORE = -1e3  # its exponential is zero even in float64

# Causes

CANCELLED = 16  # times smaller than its operands: four bits are gone
MANY_TERMS = 16  # additions at one line. Fewer lose under two bits
LONG_SUM = 64  # terms inside one op, before its error is put down to summing

# Others

HARMLESS_FORMULA = 0.02  # roundings. Another formula that is so close cannot change a run in this type
MANY_READS = 16  # by the host, or elements in one read. A flag or two is ordinary
LIBRARY_SUM = (
    0.25  # of its size. PyTorch's CPU kernels sum some weight gradients in half, and training bears it
)
