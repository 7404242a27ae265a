// The kernels that do not depend on the equation. Threads write disjoint outputs, and use no shared memory.

__device__ __forceinline__ size_t thread_index() { return size_t(blockIdx.x) * blockDim.x + threadIdx.x; }

// Reduces each row to `sums_per_row` partial sums. They are interleaved, so that reads are coalesced.
extern "C" __global__ void partial_sums(const double* values, double* sums, size_t row_count, size_t row_length,
                                        size_t sums_per_row) {
    const size_t i = thread_index();
    if (i >= row_count * sums_per_row) return;
    const double* row = values + i / sums_per_row * row_length;
    double sum = 0.0;
    for (size_t k = i % sums_per_row; k < row_length; k += sums_per_row) sum += row[k];
    sums[i] = sum;
}

// Copies each task's n × n matrix to `packed`, adds its ridge to the diagonal, and stores a pointer to the copy.
extern "C" __global__ void add_ridge(const double* matrices, size_t batch_stride, size_t leading_dimension,
                                     const double* ridges, size_t ridge_stride, double* packed, double** pointers,
                                     size_t task_count, size_t n) {
    const size_t i = thread_index();
    const size_t task = i / (n * n);
    const size_t row = i / n % n;
    const size_t column = i % n;
    if (task >= task_count) return;
    const double ridge = row == column ? ridges[task * ridge_stride] : 0.0;
    packed[i] = matrices[task * batch_stride + row * leading_dimension + column] + ridge;
    if (row == 0 && column == 0) pointers[task] = packed + i;
}

// Copies each task's vector of length n, and stores a pointer to the copy.
extern "C" __global__ void copy_vectors(const double* vectors, double* copies, double** pointers, size_t task_count,
                                        size_t n) {
    const size_t i = thread_index();
    if (i >= task_count * n) return;
    copies[i] = vectors[i];
    if (i % n == 0) pointers[i / n] = copies + i;
}

// Sets a task's solution to NaN if the status of its factorization is nonzero.
extern "C" __global__ void mark_failures(double* solutions, const int* statuses, size_t task_count, size_t n) {
    const size_t i = thread_index();
    if (i < task_count * n && statuses[i / n] != 0) solutions[i] = nan("");
}
