// Words a forecast for `sluice plan`. `changes` are those that would make a job fit.

#ifndef SLUICE_TRAINER_REPORT_FORECAST_REPORT_H_
#define SLUICE_TRAINER_REPORT_FORECAST_REPORT_H_

#include <string>
#include <vector>

#include "sluice/trainer/planning/forecast.h"

namespace sluice {

std::string DescribeForecast(const Forecast& forecast, const std::vector<std::string>& changes);
std::string ForecastToJson(const Forecast& forecast, const std::vector<std::string>& changes);

}  // namespace sluice

#endif  // SLUICE_TRAINER_REPORT_FORECAST_REPORT_H_
