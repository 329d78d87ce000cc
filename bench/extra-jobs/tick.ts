import { job, range } from 'millrace';

export default job({ name: 'tick-template', flow: () => range(0, 1) });
