/** Each workload has a job in `jobs/` and a query in `peers/`. `target` is the required speedup over Spark. */
export const WORKLOADS = [
  { name: 'wordcount', target: 3, output: 'ndjson-bag' },
  { name: 'etl', target: 3, output: 'ndjson-bag' },
  { name: 'groupby', target: 6, output: 'ndjson-bag' },
  { name: 'join', target: 4, output: 'ndjson-bag' },
  { name: 'sort', target: 4, output: 'ordered-csv' },
  { name: 'sessions', target: 3, output: 'ndjson-bag' },
];

/** Returns one row per workload. A failure becomes an error row, so that the other measurements are preserved. */
export async function measureWorkloads(workloads, measureWorkload) {
  const rows = [];
  for (const workload of workloads) {
    const { name } = workload;
    console.error(`Timing ${name}`);
    rows.push({ name, ...(await measureWorkload(workload).catch((error) => ({ error: error.message }))) });
  }
  return rows;
}
