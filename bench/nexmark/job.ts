import { job, readNdjson, writeNdjson } from 'millrace';
import { type Bid, QUERIES } from './queries.ts';

export default job({
  name: 'nexmark',
  params: { query: String, bids: String, out: String },
  settings: { 'execution.mode': 'streaming', 'checkpoint.interval': '1s' },
  flow: ({ query, bids, out }) => QUERIES[query](readNdjson<Bid>(bids)).pipe(writeNdjson(out)),
});
