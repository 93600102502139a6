"""The numbers that steer a verdict, each with its reason. After a change, run both detection benchmarks.

A *rounding* is the unit roundoff of the type that a layer computes in. Errors are root mean squares.
"""

from gradlab.report import steps

# Own error

LIMIT = steps.LIMIT  # this and LARGE_SHARE are defined there because reading a report needs them
PLAINLY_SOUND = LIMIT / 4  # budgets without input noise. Below this, noise could not change the verdict
HALF_ELEMENT_LIMIT = 32.0  # one element of millions is unlucky by 6 deviations, on top of the usual 3 or so
SINGLE_ELEMENT_LIMIT = 64.0  # half types round once, but in float32 every inner step rounds
SUM_GROWTH = 1 / 4  # roundings, times the square root of the terms: their errors add up at random
LONGEST_SUM = 65_536  # terms. Libraries add longer sums in blocks, so the error grows no further
PERTURBATIONS = 5  # one draw can underestimate a small tensor's noise by 3 times; five seldom do
LARGEST_OF_DRAWS = 1.5  # how much larger than one draw the elementwise maximum of five is
KINK_PROBES = 3  # each crosses a given jump with a probability of at least a half
KINK_ROUNDINGS = (16, 128)  # the size of a probe. Rounding inside a layer moves a value by several
KINK_REACH = (1e-4, 1 / 32)  # relative. Sums move float32 values further, and beyond a 32nd curvature shows
LIBRARY_SLACK = 2.0**-13  # float32 library ops round their own constants. This is below any half rounding
HARMLESS_ROUNDING = 2.0**-16  # a formula that keeps 16 bits is 32 times finer than float16, and trains alike
LIBRARY_SUM = 0.25  # PyTorch's CPU kernels sum some weight gradients in half, and training tolerates that
QUANTISED = 2.0**-8  # the rounding of a layer with quantised weights, whose kernel may put its input in int8
SCORE_ROUNDINGS = 4  # of float32: an attention score is a sum over a head's features
LARGEST_SCORE = 1e5  # adding a larger mask erases the scores, and leaves nothing to round

# A share of the value

LARGE_SHARE = steps.LARGE_SHARE
USELESS = 0.5  # as much error as value. An input so far from the reference's shows an earlier fault
NEXT_TO_ZERO = 1e-4  # of what one rounding moves it by: the value is zero in exact arithmetic
FEWEST_ELEMENTS = 4  # fewer sums than this may all come near zero by chance
OTHER_INPUT = 1 / 16  # relative. It moves such a sum away from zero, and keeps the input similar
SENSITIVE = LARGE_SHARE / 4  # of a result. If one rounding moves it so far, a few can spoil it
LEAST_GAIN = 32  # five bits lost in one layer. Norms and softmaxes of ordinary data lose up to three
HARMLESS_GRADIENT = 0.01  # of a gradient's norm, or of all. An optimizer's own noise is far larger

# Stored values

STORED_ROUNDINGS = 64  # rounding its weights costs an ordinary layer 1, and rotary rates 25 at 512 positions
STORED_LEAST = 0.02  # in float16, 64 roundings are 3%. This prevents harmless alarms in float32
STORED_GAIN = 4  # with less, the error of the layer's input explains its inherited error

# A constant factor

LEAST_SLOPE = 0.05  # roundings. Below this, rounding to nearest is itself biased on real data
LIBRARY_SLOPE = 0.5  # roundings. Tensor cores truncate their sums, and fused attention shows a bias of 0.13
CONSTANT_SLOPE = 1e-6  # that of a constant which is written to six digits
SIGNIFICANT = 8.0  # standard errors: never by chance, over all the tensors of a large model
FEWEST_GROUPS = 4  # rows or channels, to estimate a standard error from
FEWEST_FOR_SLOPE = 32  # elements. With fewer, that estimate is itself off by chance

# A fast path, run in float32

WIDER_LIMIT = 8 * LIMIT  # budgets of float32, which are only scaled down from the half type's, so coarse
LEAST_GAP, LEAST_ELEMENT_GAP = 1 / 20, 4  # half budgets. A smaller gap cannot be found in the tested run
SHARED_GAP = 0.5  # the tested run's error must contain that gap 0.5 to 1.5 times

# Finite differences

FINE_STEPS = (1e-6, 1e-7, 1e-8)  # relative. Between float64's rounding and the function's curvature
FINE_TOLERANCE = 1e-5  # of the slope's usual size; well above constants that are written to eight digits
ONE_SIDED_TOLERANCE = 1e-4  # curvature does not cancel in a difference to one side
COARSE_STEPS = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)  # for layers that round to float32 where it cannot be lifted
COARSE_TOLERANCE = 1e-2  # what those steps can tell
STEADY = 1 / 20  # of the gap. Rounding and curvature change with the step by far more, a wrong rule does not
DOUBTFUL = 1e-4  # a gap too small to prove anything, and too large for float32's rounding
DIRECTIONS = 8  # after a doubt. A random one may be nearly orthogonal to the rule's error
NUDGE = 1e-3  # relative. It moves away from ties and zeros by more than any fine step
BOTH_SIDES = 0.01  # of the gap. Sides that agree so well show that the direction crosses no kink
KINK_STEP = 1e-9  # relative. It moves off one kink, and reaches no other
KINK_TOLERANCE = 1e-3  # a wrong rule at a kink is off by a large part of the slope, such as a half
POLE = 1e3  # times steeper than nearby. Rules clamp the gradient there on purpose
SECOND_TOLERANCE = 1e-3  # differences of gradients have less room between rounding and curvature
LEAST_CURVATURE = 1e-6  # of the gradient. Less than this is float64's rounding, divided by a fine step

# Range

MOSTLY_LOST, PARTLY_LOST = 0.5, 0.1  # of the squared norm that became zero: an error, and a warning
NEAR_LEAST = 4  # times the smallest subnormal. Larger values almost never round to zero
DROWNED = 10  # times the value. With so much inherited error, it was lost before it underflowed
MANY_GRADIENTS = 1 / 4  # of the parameters. More than a side branch has
FLOAT64_NOISE = 1e-14  # what float64 leaves of a value that is zero in exact arithmetic
EXACT_NOISE = 1e-9  # of a layer's other results: the same, after long sums and a fine step
NOISE_PROBE, REPLACED = 1e-6, 0.1  # no true value moves by a tenth when its inputs move by a millionth
VANISHED = 1e-10  # a layer that passes on less of its gradient may have stopped it, in any precision
LITTLE_HEADROOM = 4  # times below the largest number. Activations vary so much from batch to batch
MASKED_SCORE = -1e3  # its exponential is zero even in float64
SIZABLE_GRADIENT = 0.1  # of the largest. Saturation that loses only smaller ones changes no update

# Causes

SPOILED = 1 / 3  # of the error. The op whose rounding brings so much is the main cause
CANCELLED = 16  # times smaller than its operands: four bits are gone
CANCELLING_SHARE = 0.1  # of the elements. In any sum, a twentieth cancel that much by chance
UNDERFLOWN = 4 * LIMIT  # roundings. A subnormal that is so far off has lost five bits
STRAY_SHARE = 0.01  # of the elements. Any large tensor has a few subnormal ones
NEAR_ONE = 8 * LIMIT  # roundings. So near, the distance from 1 keeps fewer than six bits
MANY_TERMS = 16  # additions at one line. Fewer lose under two bits
LONG_SUM = 64  # terms inside one op, before its error is put down to summing
LEAST_TF32, MOST_TF32 = 1 / 64, 8 * LIMIT  # roundings of TF32: above float32's error, and within a gain of 8

# Others

HARMLESS_FORMULA = 0.02  # roundings. Another formula that is so close cannot change a run in this type
OFF_KINKS = 0.01  # of a difference between two rules. If less is left at a nudged input, it lay at kinks
VARIES = 0.1  # of a perturbation's effect. An exact result that varies so much would widen its own budget
SETTLED = 1e-10  # of a weight, in each call. Above float64's rounding, and 1% only after 100 million steps
DRIFT = 0.05  # of a recomputed input. In bfloat16, 6 correct reversible blocks drift by 0.6%, 48 by 3%
MANY_READS = 16  # by the host, or elements in one read. A flag or two is ordinary
