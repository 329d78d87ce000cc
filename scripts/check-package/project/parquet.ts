import { from, job, readParquet, writeParquet } from 'millrace';

export default job({
  name: 'parquet',
  params: { write: false },
  flow: ({ write }) => (write ? from([{ n: 1 }, { n: 2 }]).pipe(writeParquet('n.parquet')) : readParquet('n.parquet')),
});
