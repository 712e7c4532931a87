#pragma once

#define MOEJAX_EXPORT extern "C" __attribute__((visibility("default")))
