import { defineServiceSuite } from './suite.ts';

defineServiceSuite(async () => ({}));
