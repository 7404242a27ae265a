// `FourierSeries::derivative` and `Spline::derivative`, on the records that `packed.rs` lays out.

RAPHSON_FN double series(const double* numbers, int order, double at) {
    const double wavenumber = 6.283185307179586 / (numbers[2] - numbers[1]);
    double sum = 0.0;
    for (const double* term = numbers + 3; term < numbers + 3 + 3 * int(numbers[0]); term += 3) {
        const double phase = term[0] * wavenumber * (at - numbers[1]) + order * 1.5707963267948966;
        sum += raphson_powi(term[0] * wavenumber, order) * (term[1] * cos(phase) - term[2] * sin(phase));
    }
    return sum;
}

RAPHSON_FN double spline(const double* numbers, int order, double at) {
    const int count = int(numbers[0]);
    const double *knots = numbers + 1, *values = knots + count, *second_derivatives = values + count;
    const double low = knots[0], high = knots[count - 1], clamped = at < low ? low : at > high ? high : at;
    if (order > 0 && fabs(at - clamped) > 1e-6 * (high - low)) return 0.0;
    int k = 0;
    for (int upper = count - 1; upper - k > 1;) {
        const int middle = (k + upper) / 2;
        if (knots[middle] <= clamped) k = middle; else upper = middle;
    }
    const double h = knots[k + 1] - knots[k], s = clamped - knots[k];
    const double second = second_derivatives[k], third = (second_derivatives[k + 1] - second) / h;
    const double taylor[] = {values[k], (values[k + 1] - values[k]) / h - h * (second / 2 + h * third / 6), second, third};
    double sum = 0.0;
    for (int power = 3; power >= order; power--) sum = taylor[power] + sum * s / (power - order + 1);
    return sum;
}

$FORMULAS
RAPHSON_FN double raphson_input(const void* data, int input, int o0, int o1, int o2, int o3, double a0, double a1,
                                double a2, double a3) {
    const double* numbers = static_cast<const double*>(data);
    const double* tagged = numbers + size_t(numbers[$PARAMS + input]);
    const double at[] = {a0, a1, a2, a3};
    const int orders = o0 | o1 << 8 | o2 << 16 | o3 << 24;
    switch (int(tagged[0])) {
        case 0: return series(tagged + 1, orders, at[0]);
$CASES        default: return spline(tagged + 1, orders, at[0]);
    }
}
