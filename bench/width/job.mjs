import { job } from 'millrace';
import { FLOWS } from './flows.mjs';

export default job({
  name: 'width',
  params: { kind: String, input: '-', data: '.', out: 'out.parquet' },
  flow: ({ kind, ...params }) => FLOWS[kind](params),
});
