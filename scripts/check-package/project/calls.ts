import { job, range, sortBy, subtasks } from 'millrace';

export default job({
  name: 'calls',
  flow: () =>
    range(1, 3).pipe(
      subtasks(async (n) => n * n),
      sortBy((square) => square),
    ),
});
